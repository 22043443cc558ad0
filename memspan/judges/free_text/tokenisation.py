"""Tokenise and stem text, and measure the overlap of content words."""

import re
from functools import lru_cache

import Stemmer

_FUNCTION_WORD_TEXT = """a an the and or but of in on at to for from by with as into onto out about than then so if
    is are was were be been being am do does did have has had will would can could should might
    i me my mine we us our you your yours he him his she her it its they them their user
    this that these those there here what which who whom whose when where why how
    s t d ve ll m re not no also just some any own very got get called named titled such
    each every mentioned recommended suggested said"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORD_TEXT.split())
_TOKEN = re.compile(
    r"date_\d\d?_\d\d?|time_\d\d?_\d\d?(?:_[ap]m)?|year_\d{4}|\d+(?:\.\d+)?(?:(?:st|nd|rd|th)\b)?|[^\W\d_]+|[+#](?<=[a-z].)"
)


def tokenise_text(text: str) -> list[str]:
    return _TOKEN.findall(text)


@lru_cache(maxsize=50_000)
def _stem_token(token: str) -> str:
    if token[0].isdigit():
        return token.rstrip("stndrh")
    # `Stemmer` is not thread-safe, and is cheap to construct with a cache size of 0.
    return Stemmer.Stemmer("english", 0).stemWord(token)


def extract_content_stems(text: str) -> list[str]:
    """Return the stems of the tokens of `text` that are not in `FUNCTION_WORDS`, in order."""
    return [_stem_token(token) for token in tokenise_text(text) if token not in FUNCTION_WORDS]


def compute_stem_recall(expected_stems: set[str], text: str) -> float:
    """Return the fraction of `expected_stems` that `text` contains."""
    return (
        len(expected_stems.intersection(extract_content_stems(text))) / len(expected_stems) if expected_stems else 0.0
    )
