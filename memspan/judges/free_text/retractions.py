"""Remove the values that a response negates or marks as outdated."""

import re

_CLAUSE = r"(?:(?!\b(?:but|and|now|currently)\b)(?:[^,;.\n()]|\.\d)){0,120}"
_NEGATED_CLAUSE = re.compile(rf"(?:\b(?:not(?! only)|never|no longer|rather than|instead of)|n't) {_CLAUSE}")
_OUTDATED_CLAUSE = re.compile(
    rf"\b(?:previously|initially|originally|formerly|used to|at first|(?:up|down) from)\b"
    rf"(?! (?:that|mentioned|said|told)),?{_CLAUSE}"
)
_VALUE_CHANGE = re.compile(
    r"\b(?:chang|switch|mov|increas|decreas|upgrad|updat|went|gone|grew|grown|rose|dropp|improv)\w{0,3}"
    r"(?: \w{1,15}){0,3}? from (?P<old>[^,;\n]{1,60}?) to\b"
)
_PAST_VALUE_QUESTION = re.compile(r"\b(?:previous|initial|original|former|used to|first|before|earlier|start|began)")
_CURRENT_VALUE_MARKER = re.compile(r"\b(?:now|current|recent|latest|later|since|updated|then|up from|down from)")


def remove_retractions(question: str, text: str) -> str:
    if not _NEGATED_CLAUSE.search(question):
        text = _NEGATED_CLAUSE.sub("", text)
    if _PAST_VALUE_QUESTION.search(question):
        return re.sub(_VALUE_CHANGE.pattern + _CLAUSE, r"\g<old>", text)
    text = _VALUE_CHANGE.sub("now", text)
    if not _CURRENT_VALUE_MARKER.search(text):
        return text
    text = re.sub(rf"\b(?:was|were|had)\b{_CLAUSE}(?=(?:[,;.]|[,;.]? but|[,;.]? and) (?:\w+ ){{0,2}}now\b)", "", text)
    return _OUTDATED_CLAUSE.sub("", text)
