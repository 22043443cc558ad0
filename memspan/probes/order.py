from datetime import date, timedelta
from typing import ClassVar

from memspan.errors import InputError
from memspan.probes.base import EVERY_HELP, Probe
from memspan.probes.belongings import belonging
from memspan.probes.dice import Dice
from memspan.probes.questions import YES_NO_PATTERN, Query
from memspan.specs import Size, option

_START_DATE, _DAY_COUNT = date(2001, 1, 1), 7000


class Order(Probe):
    """Which of two dated events came first. Statement order is independent of date order."""

    every: Size | None = option(64, EVERY_HELP)

    reserved: ClassVar[str] = r"\bbought my\b"

    @property
    def steps(self) -> int:
        return 2

    def prepare(self) -> None:
        super().prepare()
        if self.absent:
            raise InputError("order does not accept absent=: it has no keys that could be absent")

    def statement(self, dice: Dice, item: int, step: int) -> str:
        return (
            f"I bought my {belonging(dice, 2 * item + step)} on {self._get_purchase_date(dice, item, step):%Y/%m/%d}."
        )

    def query(self, dice: Dice, item: int, affirm: bool) -> Query:
        ordered_steps = sorted((0, 1), key=lambda step: self._get_purchase_date(dice, item, step), reverse=not affirm)
        first_subject, second_subject = (belonging(dice, 2 * item + step) for step in ordered_steps)
        return Query(
            kind="order",
            text=f"Did I buy my {first_subject} before my {second_subject}? Answer yes or no.",
            answers=("yes" if affirm else "no",),
            pattern=YES_NO_PATTERN,
            chance=0.5,
            needed=(0, 1),
        )

    def _get_purchase_date(self, dice: Dice, item: int, step: int) -> date:
        return _START_DATE + timedelta(dice.shuffled("day", (2 * item + step) % _DAY_COUNT, _DAY_COUNT))
