"""Normalise the characters, numbers, dates and times in a text.

`14 Feb` and `February 14th` both become `date_2_14`, `6:45 a.m.` becomes `time_6_45_am`,
and `one thousand and five` becomes `1005`.
"""

import re
import unicodedata

MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:3]: month_number for month_number, name in enumerate(MONTH_NAMES.split(), 1)}
_MONTH = "|".join([*MONTH_NAMES.split(), "sept", *_MONTH_NUMBERS])

_WORDS_BELOW_20 = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen"""
_TENS_WORDS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate(_WORDS_BELOW_20.split())} | {
    word: 10 * tens_digit for tens_digit, word in enumerate(_TENS_WORDS.split(), 2)
}
_SCALES = {"dozen": 12, "hundred": 100, "k": 1000, "thousand": 1000, "million": 10**6, "billion": 10**9}
_DIGIT_WORD = "|".join(_WORDS_BELOW_20.split()[1:10])
_BELOW_100 = rf"(?:(?:{_TENS_WORDS.replace(' ', '|')})(?:[ -](?:{_DIGIT_WORD}))?|{'|'.join(_WORDS_BELOW_20.split())})\b"
_SCALE = r"(?:dozen|hundred|thousand|million|billion)\b"
_SPELLED_NUMBER = re.compile(rf"\b(?:{_BELOW_100}|a(?= {_SCALE}))(?: {_SCALE}(?:(?: and)? {_BELOW_100})?){{0,4}}")
_DURATION_UNIT = r"(?:second|minute|hour|day|week|month|year|decade)"
_DIGITS = r"\d{1,15}(?:\.\d{1,9})?"
UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u1100-\u11ff\u3040-\u9fff]+")  # Thai, Korean, Japanese, Chinese
_PUNCTUATION_TABLE = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2212\u2044", "''\"\"---/")


def normalise_characters(text: str) -> str:
    """Return `text` in lower case, without accents or typographic punctuation."""
    if not text.isascii():
        text = unicodedata.normalize("NFKD", text.replace("\u00bd", " and a half"))
        text = re.sub("[\u0300-\u036f]", "", text).translate(_PUNCTUATION_TABLE)
        text = UNSPACED_SCRIPT.sub(r" \g<0> ", text)
    return text.lower()


def _format_decimal(value: float) -> str:
    return f"{value:.6f}".rstrip("0").rstrip(".")


def _format_spelled_number(match: re.Match[str]) -> str:
    total = group_value = 0
    for word in re.split("[ -]", match[0]):
        scale = _SCALES.get(word, 0)
        if scale >= 1000:
            total, group_value = total + max(group_value, 1) * scale, 0
        elif scale:
            group_value = max(group_value, 1) * scale
        else:
            group_value += _NUMBER_WORDS.get(word, 0)
    return str(total + group_value)


def _format_date(month: str, day: str, year: str | None) -> str:
    month_number = int(month) if month.isdigit() else _MONTH_NUMBERS[month[:3]]
    return f"date_{month_number}_{int(day)}" + (f" year_{year}" if year else "")


def _format_time(match: re.Match[str]) -> str:
    hour, minute = int(match["hour"]), int(match["minute"] or 0)
    meridiem = match["meridiem"]
    if not meridiem and not match["minute"] and not match["clock"]:
        return match[0]
    if hour > 24:
        return f"{hour} minutes {minute} seconds" if match["minute"] else match[0]
    if meridiem:
        suffix = "_am" if meridiem.startswith("a") or "morning" in meridiem else "_pm"
    else:
        suffix = "_pm" if hour > 12 else "_am" if hour == 0 else ""
    return f"time_{hour % 12}_{minute}{suffix}"


_DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th)?"
_YEAR = r"(?:,? (?P<year>(?:19|20)\d\d)\b)?"
_DATE_PATTERNS = [
    re.compile(r"\b(?P<year>\d{4})[/-](?P<month>\d\d?)[/-](?P<day>\d\d?)\b"),
    re.compile(rf"\b(?P<month>{_MONTH})\.? (?:the )?{_DAY}\b(?![:.]\d){_YEAR}"),
    re.compile(rf"\b{_DAY} (?:of )?(?P<month>{_MONTH})\b{_YEAR}"),
    re.compile(r"\b(?P<month>[01]?\d)/(?P<day>[0-3]?\d)(?:/(?P<year>\d{4}))?\b"),
]
_TIME = re.compile(
    r"\b(?P<hour>\d\d?)(?::(?P<minute>[0-5]\d))?(?P<clock> o'clock)?"
    r"(?: ?(?P<meridiem>[ap]\.?m\b|in the (?:morning|afternoon|evening)))?\b"
)
_DATE_OR_TIME = re.compile(
    r"\b(?:\d{4}[/.-]\d\d?[/.-]\d\d?(?:t[\d:.+-]+z?)?|\d\d?[/.-]\d\d?[/.-](?:\d\d){1,2}|\d\d?/(?:19|20)\d\d"
    rf"|(?:\d\d?(?:st|nd|rd|th)?[ -](?:of )?(?:{_MONTH})|(?:{_MONTH})\.? (?:the )?\d\d?(?:st|nd|rd|th)?)"
    r"(?:(?:\.?,? |-| of )(?:19|20)\d\d)?"
    rf"|(?:{_MONTH}|in|since|during)(?:\.?,? | of )(?:19|20)\d\d"
    r"|\d\d?(?::\d\d){1,2}(?: ?[ap]m)?|\d\d?(?:\.\d\d)? ?(?:[ap]\.?m|o'clock)|\d\d?(?:st|nd|rd|th))\b"
)
_IDIOM_REPLACEMENTS = {
    "twice": "2 times",
    "thrice": "3 times",
    "noon": "12 pm",
    "midnight": "12 am",
    "a couple of": "2",
    "a single": "1",
    "a fortnight": "2 weeks",
    "per cent": "%",
    "percent": "%",
}
_IDIOM = re.compile(rf"\b(?:{'|'.join(_IDIOM_REPLACEMENTS)})\b")
_PRONOUN_ONE = re.compile(
    r"\b(the|this|that|which|no|each|any|last|first|new|old|recent|other) one\b(?!-)|\bone(?= (?:is|was)\b)"
)
_ONCE = re.compile(r"\bonce\b(?= (?:an?|per|every|each)\b|[.*,]|$)")
_HALF_DURATION = re.compile(rf"(?<!and.a.)\bhalf(?: an?)?[ -](?={_DURATION_UNIT})")
# "30 minutes a day" is a rate, and only "a day" on its own is a duration.
_SINGLE_DURATION = re.compile(
    rf"(^|[:*] ?|\b(?:about|for|over|is|was|took|around|than|of|just|in) )an? (?={_DURATION_UNIT}\b)"
)
_HALF_SUFFIX = re.compile(r"\b(\d{1,9})( [a-z]{1,9})?[ -]and[ -]a[ -]half\b")
_GROUPED_DIGITS = re.compile(r"(?<![\d,])\d{1,3}(?:,\d{3}){1,4}(?!,?\d)")
_SCALED_NUMBER = re.compile(rf"\b({_DIGITS})(k\b| {_SCALE})")


def remove_dates(text: str) -> str:
    """Remove dates and times of day. `text` must be the output of `normalise_characters`."""
    return _DATE_OR_TIME.sub(" ", text)


def convert_number_words(text: str) -> str:
    return _SPELLED_NUMBER.sub(_format_spelled_number, _PRONOUN_ONE.sub(r"\1", text))


def normalise_numbers(text: str) -> str:
    """Rewrite numbers, dates and times in canonical form. `text` must be the output of `normalise_characters`."""
    text = _IDIOM.sub(lambda match: _IDIOM_REPLACEMENTS[match[0]], text)
    text = _ONCE.sub("1 time", text)
    text = _SINGLE_DURATION.sub(r"\g<1>1 ", _HALF_DURATION.sub("0.5 ", text))
    text = convert_number_words(text)
    if not re.search(r"\d", text):
        return text
    text = _GROUPED_DIGITS.sub(lambda match: match[0].replace(",", ""), text)
    text = _HALF_SUFFIX.sub(r"\1.5\2", text)
    text = _SCALED_NUMBER.sub(lambda match: _format_decimal(float(match[1]) * _SCALES[match[2].strip()]), text)
    for pattern in _DATE_PATTERNS:
        text = pattern.sub(lambda match: _format_date(match["month"], match["day"], match["year"]), text)
    return _TIME.sub(_format_time, text)
