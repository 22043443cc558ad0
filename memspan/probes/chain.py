from typing import Annotated, ClassVar

from pydantic import Field

from memspan.probes.base import EVERY_HELP, Probe
from memspan.probes.belongings import CODE_PATTERN, CODES, belonging, code
from memspan.probes.dice import Dice
from memspan.probes.questions import Query
from memspan.specs import Size, option


class Chain(Probe):
    """Following references across sessions."""

    every: Size | None = option(64, EVERY_HELP)
    hops: Annotated[int, Field(ge=1, le=64)] = option(2, "references between the question and the code")

    reserved: ClassVar[str] = r"\bcode (for|as)\b"

    @property
    def steps(self) -> int:
        return self.hops + 1

    def statement(self, dice: Dice, item: int, step: int) -> str:
        link_index = item * self.steps + step
        if step == 0:
            return f"The code for my {belonging(dice, link_index)} is {code(dice, item)}."
        return f"My {belonging(dice, link_index)} has the same code as my {belonging(dice, link_index - 1)}."

    def query(self, dice: Dice, item: int, affirm: bool) -> Query:
        subject = belonging(dice, item * self.steps + self.hops)
        return Query(
            kind="chain",
            text=f"What is the four-digit code for my {subject}?",
            cue=f"The four digits for your {subject} are",
            answers=(code(dice, item),),
            pattern=CODE_PATTERN,
            chance=1 / CODES,
            needed=tuple(range(self.steps)),
        )
