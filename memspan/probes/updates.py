from typing import Annotated, ClassVar

from pydantic import Field

from memspan.probes.base import EVERY_HELP, Probe
from memspan.probes.belongings import CODE_PATTERN, CODES, belonging, code
from memspan.probes.dice import Dice
from memspan.probes.questions import Query
from memspan.specs import Size, option


class Updates(Probe):
    """The latest of several values."""

    every: Size | None = option(64, EVERY_HELP)
    changes: Annotated[int, Field(ge=1, le=64)] = option(2, "how often each code is changed")

    reserved: ClassVar[str] = r"\bcode for\b"

    @property
    def steps(self) -> int:
        return self.changes + 1

    def statement(self, dice: Dice, item: int, step: int) -> str:
        verb = "changed" if step else "set"
        return f"I {verb} the code for my {belonging(dice, item)} to {code(dice, item * self.steps + step)}."

    def query(self, dice: Dice, item: int, affirm: bool) -> Query:
        subject = belonging(dice, item)
        return Query(
            kind="updates",
            text=f"What is the code for my {subject} now?",
            cue=f"The code for your {subject} is now",
            answers=(code(dice, item * self.steps + self.changes),),
            pattern=CODE_PATTERN,
            chance=1 / CODES,
            needed=(self.changes,),
        )
