"""Parse quantities and their units from normalised text, and compare them."""

import math
import re
from dataclasses import dataclass

from memspan.judges.free_text.tokenisation import FUNCTION_WORDS

_SECONDS_PER_DAY = 86_400.0
# Each row has a unit's names, its dimension, and its size in that dimension's smallest unit.
_UNIT_TABLE = [
    ("second sec", "duration", 1.0),
    ("minute min", "duration", 60.0),
    ("hour hr h", "duration", 3600.0),
    ("day night", "duration", _SECONDS_PER_DAY),
    ("week wk", "duration", 7 * _SECONDS_PER_DAY),
    ("month", "duration", 30 * _SECONDS_PER_DAY),
    ("year yr", "duration", 360 * _SECONDS_PER_DAY),  # so that twelve months are a year
    ("decade", "duration", 3600 * _SECONDS_PER_DAY),
    ("$ dollar usd buck", "dollars", 100.0),
    ("cent", "dollars", 1.0),
    ("\u20ac euro eur", "euros", 1.0),
    ("\u00a3 gbp", "sterling", 1.0),
    ("%", "share", 1.0),
    ("gram g", "weight", 1.0),
    ("kilogram kilo kg", "weight", 1000.0),
    ("ounce oz", "weight", 28.3495),
    ("pound lb", "weight", 453.592),
    ("millimeter millimetre mm", "length", 1.0),
    ("centimeter centimetre cm", "length", 10.0),
    ("meter metre", "length", 1000.0),
    ("kilometer kilometre km", "length", 1e6),
    ("inch inche", "length", 25.4),
    ("foot feet ft", "length", 304.8),
    ("mile mi", "length", 1_609_344.0),
    ("liter litre", "volume", 1000.0),
    ("ml", "volume", 1.0),
    ("gallon", "volume", 3785.41),
    ("mb megabyte", "storage", 1.0),
    ("gb gigabyte", "storage", 1000.0),
    ("tb terabyte", "storage", 1e6),
    ("mbps", "bandwidth", 1.0),
    ("gbps", "bandwidth", 1000.0),
]
_UNITS = {
    unit_name: (dimension, unit_size)
    for unit_names, dimension, unit_size in _UNIT_TABLE
    for unit_name in unit_names.split()
}
_CALENDAR_UNIT_SIZES = {_UNITS[unit_name][1] for unit_name in ("day", "week", "month")}
_NUMBER = r"\d{1,18}(?:\.\d{1,9})?"
_QUANTITY = re.compile(
    rf"(?P<sign>(?<![^\s*(])-(?! ))?(?P<currency>[$\u20ac\u00a3])? ?(?<![\w.])(?P<low>{_NUMBER})"
    r"(?!\d|st\b|nd\b|rd\b|th\b)"
    rf"(?:(?:-| to )[$\u20ac\u00a3]?(?P<high>{_NUMBER}))?"
    r"\*{0,2}[ -]?(?:(?:full|whole|more|different|total) )?(?P<noun>%|[a-z]{1,20})?"
    r"(?: (?:a|per|each|every) (?P<period>day|week|month|year)\b)?"
)
_RESULT_PREFIX = re.compile(r"(?:=|\btotal(?:s|ing)?\b(?:[^\d.\n]{0,20}|[^\d.\n]{0,100} (?:is|was))|\bsum is)\W{0,5}$")
_RESULT_SUFFIX = re.compile(r"[^\d,.\n]{0,25}\b(?:in total|altogether|combined|in all)\b")


@dataclass(frozen=True)
class Quantity:
    """A value, or a range from `low` to `high`, parsed from `text[start:end]`."""

    low: float
    high: float
    noun: str = ""
    dimension: str = ""
    unit_size: float = 1.0
    start: int = 0
    end: int = 0
    period: str = ""
    """For a rate, such as "3 times a week", the word for its period."""

    @property
    def is_calendar_count(self) -> bool:
        return self.dimension == "duration" and self.unit_size in _CALENDAR_UNIT_SIZES

    def equals_quantity(self, other: "Quantity") -> bool:
        """Return whether `other` equals this quantity after unit conversion."""
        if self.period and other.period and self.period != other.period:
            return False
        conversion_factor = 1.0
        if self.dimension and other.dimension:
            if self.dimension != other.dimension:
                return False
            conversion_factor = other.unit_size / self.unit_size
        # Converted values are rounded: 4 weeks match 1 month, and 22 lb match 10 kg.
        relative_tolerance = 0.0 if conversion_factor == 1 else 0.07 if self.is_calendar_count else 0.01
        # "9 months and 2 days" matches 9 months.
        absolute_tolerance = 0.25 if self.is_calendar_count else 1e-9
        return all(
            math.isclose(bound, other_bound * conversion_factor, rel_tol=relative_tolerance, abs_tol=absolute_tolerance)
            for bound, other_bound in ((self.low, other.low), (self.high, other.high))
        )


def get_preceding_text(quantity: Quantity, text: str) -> str:
    return text[max(0, quantity.start - 120) : quantity.start]


def is_calculation_result(quantity: Quantity, text: str) -> bool:
    """Return whether `text` presents `quantity` as a total or as the result of a calculation."""
    return bool(_RESULT_PREFIX.search(get_preceding_text(quantity, text)) or _RESULT_SUFFIX.match(text, quantity.end))


def get_unit(word: str) -> tuple[str, float]:
    """Return the dimension and size of the unit `word`. The dimension is empty if `word` is not a unit."""
    return _UNITS.get(word) or _UNITS.get(word.removesuffix("s"), ("", 1.0))


def parse_quantities(text: str) -> list[Quantity]:
    """Return every quantity in `text`. Compounds such as "1 hour and 30 minutes" are summed."""
    quantities: list[Quantity] = []
    for match in _QUANTITY.finditer(text):
        noun = "" if match["noun"] in FUNCTION_WORDS else match["noun"] or ""
        dimension, unit_size = get_unit(match["currency"] or noun)
        low = float(match["low"]) * (-1 if match["sign"] else 1)
        high = float(match["high"]) if match["high"] else low
        start = match.start("low")
        end = match.end() if noun else max(match.end("low"), match.end("high"))
        previous_quantity = quantities[-1] if quantities else None
        if (
            previous_quantity
            and dimension
            and previous_quantity.dimension == dimension
            and previous_quantity.unit_size > high * unit_size
            and text[previous_quantity.end : start].strip(" ,*") in ("", "and")
        ):
            compound_value = previous_quantity.low + low * unit_size / previous_quantity.unit_size
            quantities[-1] = Quantity(
                compound_value,
                compound_value,
                previous_quantity.noun,
                dimension,
                previous_quantity.unit_size,
                previous_quantity.start,
                end,
            )
        else:
            quantities.append(Quantity(low, high, noun, dimension, unit_size, start, end, match["period"] or ""))
    return quantities
