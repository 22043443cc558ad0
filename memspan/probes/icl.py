from typing import Annotated, ClassVar

from pydantic import Field

from memspan.errors import InputError
from memspan.probes.base import Probe
from memspan.probes.belongings import NOUNS, belonging, get_noun_index
from memspan.probes.dice import Dice
from memspan.probes.names import generate_random_name
from memspan.probes.questions import Query
from memspan.specs import option


class ManyShot(Probe):
    """Many-shot learning: phrases get arbitrary labels by their noun, and a new phrase is asked about."""

    labels: Annotated[int, Field(ge=2, le=len(NOUNS))] = option(8, "the number of labels")

    reserved: ClassVar[str] = r"has the label"

    def prepare(self) -> None:
        super().prepare()
        if self.absent or self.shots:
            raise InputError("icl accepts neither absent= nor shots=: its history already consists of worked examples")

    def get_queryable_items(self, item_count: int) -> range:
        """Return the newest item of each noun: it is the nearest evidence, and the next phrase is not yet stated."""
        return range(max(item_count - len(NOUNS), 0), item_count)

    def statement(self, dice: Dice, item: int, step: int) -> str:
        return f'"{belonging(dice, item)}" has the label {self._get_label(dice, get_noun_index(item))}.'

    def query(self, dice: Dice, item: int, affirm: bool) -> Query:
        phrase, label = belonging(dice, item + len(NOUNS)), self._get_label(dice, get_noun_index(item))
        return Query(
            kind="icl",
            text=f'Going by the examples, which label does "{phrase}" have?',
            cue=f'"{phrase}" has the label',
            answers=(label,),
            pattern=rf"\b(?:{'|'.join(self._get_label(dice, noun_index) for noun_index in range(self.labels))})\b",
            chance=1 / self.labels,
            quote=f' {phrase.split()[-1]}" has the label {label}.',
        )

    def _get_label(self, dice: Dice, noun_index: int) -> str:
        return generate_random_name(dice, noun_index % self.labels, purpose="label")
