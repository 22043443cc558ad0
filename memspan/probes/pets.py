from typing import Any, ClassVar, Literal

from memspan.files import compute_digest
from memspan.probes.base import Probe
from memspan.probes.dice import Dice
from memspan.probes.names import generate_common_name, generate_random_name, load_name_lists
from memspan.probes.questions import YES_NO_PATTERN, Query
from memspan.specs import option

SPECIES = ("dog", "cat")
AGES = range(2, 22)


class Pets(Probe):
    """Capacity: a list of pets, asked for one's species or age."""

    ask: Literal["species", "age"] = option("species", "what is stated and asked")
    names: Literal["random", "common"] = option("random", "five random letters, or people's names")

    reserved: ClassVar[str] = r"is a (dog|cat)|years old|\bpets\b"

    def fingerprint(self) -> dict[str, Any]:
        return {"names": compute_digest(load_name_lists())} if self.names == "common" else {}

    def format_opening(self, statement_count: int) -> str:
        return f"I have {statement_count} pet{'s' if statement_count > 1 else ''}."

    def statement(self, dice: Dice, item: int, step: int) -> str:
        if self.ask == "age":
            return f"{self._get_name(dice, item)} is {self._get_age(dice, item)} years old."
        return f"{self._get_name(dice, item)} is a {SPECIES[dice.roll('species', item, 2)]}."

    def query(self, dice: Dice, item: int, affirm: bool) -> Query:
        name = self._get_name(dice, item)
        if self.ask == "age":
            return Query(
                kind="age",
                text=f"How old is {name}?",
                cue=f"{name} is",
                answers=(str(self._get_age(dice, item)),),
                pattern=r"\d+",
                chance=1 / len(AGES),
            )
        species = SPECIES[dice.roll("species", item, 2) ^ (not affirm)]
        return Query(
            kind="species",
            text=f"Is {name} a {species}? Answer yes or no.",
            answers=("yes" if affirm else "no",),
            pattern=YES_NO_PATTERN,
            chance=0.5,
        )

    def _get_name(self, dice: Dice, item: int) -> str:
        return generate_random_name(dice, item) if self.names == "random" else generate_common_name(dice, item)

    def _get_age(self, dice: Dice, item: int) -> int:
        return AGES[dice.roll("age", item, len(AGES))]
