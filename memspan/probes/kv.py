from typing import Annotated, ClassVar

from pydantic import Field

from memspan.probes.base import Probe
from memspan.probes.dice import Dice
from memspan.probes.questions import Query
from memspan.specs import option


class KeyValues(Probe):
    """Exact copying: random hexadecimal keys and values."""

    digits: Annotated[int, Field(ge=8, le=32)] = option(8, "digits in a key and in a value")

    reserved: ClassVar[str] = r"value of key"

    @property
    def min_fact_interval(self) -> int:
        return 16 + 2 * self.digits

    def statement(self, dice: Dice, item: int, step: int) -> str:
        return f"The value of key {self._generate_hex(dice, 2 * item)} is {self._generate_hex(dice, 2 * item + 1)}."

    def query(self, dice: Dice, item: int, affirm: bool) -> Query:
        key = self._generate_hex(dice, 2 * item)
        return Query(
            kind="kv",
            text=f"What is the value of key {key}?",
            cue=f"The value of key {key} is",
            answers=(self._generate_hex(dice, 2 * item + 1),),
            pattern=rf"\b[0-9a-f]{{{self.digits},}}\b",
            ignored=(key,),
            chance=16.0**-self.digits,
            max_tokens=self.digits + 4,
        )

    def _generate_hex(self, dice: Dice, index: int) -> str:
        """The first eight digits are a permutation of the index, so no key or value is repeated."""
        block_indices = range((self.digits - 1) // 8)
        suffix = "".join(f"{dice.roll(f'digits {block_index}', index, 16**8):08x}" for block_index in block_indices)
        return f"{dice.shuffled('digits', index, 16**8):08x}{suffix}"[: self.digits]
