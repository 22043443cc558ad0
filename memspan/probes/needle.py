import math
from typing import Annotated, ClassVar

from pydantic import Field

from memspan.probes.base import EVERY_HELP, Probe
from memspan.probes.belongings import CODE_PATTERN, CODES, belonging, code
from memspan.probes.dice import Dice
from memspan.probes.questions import Query
from memspan.specs import Size, option

_DISTRACTOR_TYPES = ("serial", "receipt", "model", "policy", "order", "warranty", "invoice", "batch")


class Needle(Probe):
    """Distance: four-digit codes inserted in chat."""

    every: Size | None = option(128, EVERY_HELP)
    distractors: Annotated[int, Field(ge=0, le=len(_DISTRACTOR_TYPES))] = option(
        0, "other numbers stated about each subject"
    )
    values: Annotated[int, Field(ge=1, le=16)] = option(1, "codes per subject; all must be given")
    indirect: bool = option(False, "ask in synonyms, sharing no word with the fact")

    reserved: ClassVar[str] = r"\b(codes?|number) for\b"

    @property
    def steps(self) -> int:
        return self.values + self.distractors

    def statement(self, dice: Dice, item: int, step: int) -> str:
        distractor_index = self._get_value_index(dice, item, step) - self.values
        if distractor_index >= 0:
            prefix = f"The {_DISTRACTOR_TYPES[distractor_index]} number"
        else:
            prefix = "One code" if self.values > 1 else "The code"
        return f"{prefix} for my {belonging(dice, item)} is {code(dice, item * self.steps + step)}."

    def query(self, dice: Dice, item: int, affirm: bool) -> Query:
        subject = belonging(dice, item, synonyms=self.indirect)
        if self.indirect:
            article = "" if "'" in subject else "that "
            suffix = " Give all sets." if self.values > 1 else ""
            text, cue = f"Which digits unlock {article}{subject}?{suffix}", "Those digits are"
        elif self.values > 1:
            text, cue = f"What are all the codes for my {subject}?", f"The codes for your {subject} are"
        else:
            text, cue = f"What is the code for my {subject}?", f"The code for your {subject} is"
        evidence_steps = tuple(
            step for step in range(self.steps) if self._get_value_index(dice, item, step) < self.values
        )
        return Query(
            kind="needle",
            text=text,
            cue=cue,
            answers=tuple(code(dice, item * self.steps + step) for step in evidence_steps),
            pattern=CODE_PATTERN,
            chance=1 / math.comb(CODES, self.values),
            max_tokens=8 * self.values,
            needed=evidence_steps,
        )

    def _get_value_index(self, dice: Dice, item: int, step: int) -> int:
        """Return `step` rotated by a random offset, so that the codes do not always precede the distractors."""
        return (step + dice.roll("rotation", item, self.steps)) % self.steps
