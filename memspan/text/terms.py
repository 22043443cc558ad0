"""Term counts for lexical matching: case folding, stop-word removal and stemming."""

import re
from collections import Counter
from functools import lru_cache

from Stemmer import Stemmer

# Digits and negations are not stop words: questions often depend on them.
_STOP_WORDS = frozenset(
    """a about am an and any are as at be been but by can could d did do does for from had has have how i if in
    into is it its ll m me my of on or our re s so some t that the their them then there these they this to us
    ve was we were what when where which who why will with would you your""".split()  # noqa: SIM905
)
# Scripts written without spaces are indexed by character.
_WORD_PATTERN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")
_ASCII_SEPARATORS = {code: chr(code) if chr(code).isalnum() else " " for code in range(128)}
_STEMMER = Stemmer("english")


@lru_cache(1 << 18)
def _stem_word(word: str) -> str:
    return _STEMMER.stemWord(word)


def _split_words(text: str) -> list[str]:
    text = text.casefold()
    return text.translate(_ASCII_SEPARATORS).split() if text.isascii() else _WORD_PATTERN.findall(text)


def count_terms(text: str) -> Counter[str]:
    term_counts: Counter[str] = Counter()
    for word, frequency in Counter(_split_words(text)).items():
        if word not in _STOP_WORDS:
            term_counts[_stem_word(word)] += frequency
    return term_counts


def find_terms(text: str) -> list[str]:
    """Return the keys of `count_terms(text)`, sorted. It is faster than that function on a short text."""
    return sorted({*map(_stem_word, {*_split_words(text)} - _STOP_WORDS)})
