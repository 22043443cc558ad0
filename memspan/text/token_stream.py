"""Incremental tokenisation: text that arrives in chunks gets the same token ids as the concatenated text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from memspan.errors import CallFailed

_LOOKBACK_TOKENS = 24
_OVERLAP_TOKENS = 8
_MIN_TAIL_CHARACTERS = 256
_MAX_BUFFERED_WORD_CHARACTERS = 2048  # text without whitespace must not be buffered indefinitely
_MAX_DOUBLING_TAIL_CHARACTERS = 1 << 14
_MAX_TOKEN_CHARACTERS = 256
_DIGIT_ALIGNMENT = 12  # a common multiple of the digit group sizes that tokenizers split numbers into


@dataclass
class TokenStream:
    """`encode(a) + encode(b)` can differ from `encode(a + b)`, so the newest tokens are buffered.

    `tail` is a short suffix of the text, and `released` is the prefix of its token ids that `push` has returned.
    Encoding always starts inside that prefix, so a tokenizer's start-of-string behaviour, such as adding a
    space, never affects a new token.
    """

    encode: Callable[[str], list[int]]
    tail: str = ""
    emitted_ids: list[int] = field(default_factory=list)

    def peek_tokens(self, text: str) -> list[int]:
        """Return the token ids that would follow `released` if the stream ended with `text`."""
        token_ids = self.encode(self.tail + text)
        if token_ids[: len(self.emitted_ids)] != self.emitted_ids:
            raise CallFailed(
                f"the tokenizer cannot stream: new text changed a token before the last {_LOOKBACK_TOKENS}"
            )
        return token_ids[len(self.emitted_ids) :]

    def push_text(self, text: str) -> list[int]:
        """Append `text`, and return the token ids that no later text can change."""
        pending_ids = self.peek_tokens(text)
        self.tail += text
        buffered_count = _LOOKBACK_TOKENS + self._count_last_word_tokens()
        if len(pending_ids) <= buffered_count:
            return []
        token_ids, match_length = self.emitted_ids + pending_ids, buffered_count + _OVERLAP_TOKENS
        for candidate_tail in map(self._get_tail_suffix, self._iter_tail_lengths()):
            candidate_ids = self.encode(candidate_tail)
            if len(candidate_ids) > match_length and candidate_ids[-match_length:] == token_ids[-match_length:]:
                self.tail, token_ids = candidate_tail, candidate_ids
                break
        self.emitted_ids = token_ids[:-buffered_count]
        return pending_ids[:-buffered_count]

    def _count_last_word_tokens(self) -> int:
        """Later text can change every token of an incomplete word, as when digits are grouped from the right."""
        words = self.tail.rsplit(maxsplit=1)
        last_word = self.tail[len(words[0]) :] if len(words) > 1 else self.tail
        return len(self.encode(last_word)) if len(last_word) <= _MAX_BUFFERED_WORD_CHARACTERS else 0

    def _iter_tail_lengths(self) -> Iterator[int]:
        length = _MIN_TAIL_CHARACTERS
        while length < min(len(self.tail), _MAX_DOUBLING_TAIL_CHARACTERS):
            yield length
            length *= 2
        # In a long run of one character, only a split at a token boundary preserves the later tokens.
        while length < len(self.tail):
            yield from range(length // 2, length // 2 + _MAX_TOKEN_CHARACTERS)
            length *= 2

    def _get_tail_suffix(self, min_length: int) -> str:
        """Return at least the last `min_length` characters of `tail`, aligned to `_DIGIT_ALIGNMENT` inside a number.

        An unaligned split can regroup the digits in a way that is detectable only many tokens later.
        """
        preceding_digit_count = len(re.split(r"\D", self.tail[-min_length - 1 :: -1], maxsplit=1)[0])
        return self.tail[-min_length - preceding_digit_count % _DIGIT_ALIGNMENT :]
