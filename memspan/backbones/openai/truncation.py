"""Tests whether a server silently truncates prompts, at the sizes that a run sends.

A test runs when a reply arrives for a prompt larger than any verified one, and before that reply is used. A size is a
count of reference tokens; a token count is the server's own.
"""

import itertools
import math
import random
import re
from collections.abc import Callable, Iterable
from functools import partial
from threading import Lock

from memspan.backbones.base import Completion, Prompt
from memspan.errors import CallFailed
from memspan.text.reference_tokenizer import WorldTokenizer

_MAX_UNTESTED_SIZE = 512
_HEADROOM = 1.25  # a test covers prompts up to this multiple of the one that caused it
_COUNT_TOLERANCE = 16  # tokens that splitting a text may add
_RATIO_TOLERANCE = 0.85
_SHORT_TEXT = "Hello."
_CONTROL_SIZE = 128
_MARKER_POSITIONS = (0.0, 0.5)  # a server drops the start, the middle, or the end, which holds the question
_BOUNDARY_PRECISION = 0.03
_RECALL_ATTEMPTS = 2
_CONFIRMATION_TRIALS = 8
# The most that one test sends to a server that reports usage and does not truncate, in requests and in prompts.
_MAX_REQUESTS_PER_TEST, _MAX_PROMPTS_PER_TEST = 4, 2.5
_REPLY_TOKENS = 16

# Sends a prompt. If the second argument is false, only the usage is needed and the reply may be cut off.
type SendPrompt = Callable[[Prompt, bool], Completion]


class _PromptRejected(Exception):
    """The server reported an overflow for a test prompt."""


class TruncationTest:
    """Thread-safe. It sends nothing until `is_truncated` is called."""

    def __init__(self, send_prompt: SendPrompt) -> None:
        self._send_prompt = send_prompt
        self._lock = Lock()
        self._has_found_truncation = False
        self._count_test = _CountTest(self._count_tokens)
        self._recall_test = _RecallTest(self._request_reply)

    def is_truncated(self, text: str, reported_tokens: int | None) -> bool:
        """Raises CallFailed if a test request fails, since the reply to `text` must then not be scored."""
        size = WorldTokenizer().count(text)
        if size <= _MAX_UNTESTED_SIZE and not self._has_found_truncation:
            return False
        with self._lock:
            try:
                if reported_tokens and self._count_test.is_usable(reported_tokens):
                    is_truncated = self._count_test.is_truncated(text, size, reported_tokens)
                else:
                    is_truncated = self._recall_test.is_truncated(text, size)
            except _PromptRejected:
                raise CallFailed("the truncation test failed: the server rejected a shorter prompt") from None
            self._has_found_truncation |= is_truncated
        return is_truncated

    def _count_tokens(self, text: str) -> int:
        if not (token_count := self._send_test_prompt(Prompt(text, max_tokens=_REPLY_TOKENS), False).prompt_tokens):
            raise CallFailed("the truncation test failed: the server reports usage for only some requests")
        return token_count

    def _request_reply(self, text: str) -> str:
        """`stop` marks a short-answer prompt, which gets the same reply limit as a probe's question."""
        return self._send_test_prompt(Prompt(text, max_tokens=_REPLY_TOKENS, stop=("\n",)), True).raw_reply or ""

    def _send_test_prompt(self, prompt: Prompt, needs_reply: bool) -> Completion:
        completion = self._send_prompt(prompt, needs_reply)
        if completion.status == "overflow":
            raise _PromptRejected
        if completion.sampling is None:  # no response arrived
            raise CallFailed(f"the truncation test failed: {completion.error}")
        return completion


class _CountTest:
    """In any tokenizer, the token counts of two texts add up to that of their concatenation, unless it is truncated."""

    def __init__(self, count_tokens: Callable[[str], int]) -> None:
        self._count_tokens = count_tokens
        self._line_numbers = itertools.count()
        self._template_tokens: int | None = None
        self._verified_size = self._verified_tokens = 0
        self._min_ratio = math.inf  # tokens per reference token, over the verified prompts
        self._min_truncated_size = math.inf
        self._min_size_by_truncated_count: dict[int, int] = {}
        self._omits_cached_tokens = False  # if true, a low count is no evidence of truncation

    def is_usable(self, reported_tokens: int) -> bool:
        """Returns False for a server whose usage is a placeholder."""
        if self._template_tokens is None:
            self._template_tokens = self._count_tokens(_SHORT_TEXT)
        return reported_tokens != self._template_tokens

    def is_truncated(self, text: str, size: int, reported_tokens: int) -> bool:
        if self._omits_cached_tokens and size <= self._verified_size:
            return False
        if size >= self._min_size_by_truncated_count.get(reported_tokens, math.inf):
            return True
        # A count at the limit exceeds `_verified_tokens`, and a count far below the limit has a low ratio.
        if (
            size <= self._verified_size
            and reported_tokens <= self._verified_tokens
            and reported_tokens / size >= _RATIO_TOLERANCE * self._min_ratio
            and reported_tokens not in self._min_size_by_truncated_count
        ):
            return False
        is_rejected_when_longer = False
        if _HEADROOM * size < self._min_truncated_size:
            extension = "\n" + text[: int((_HEADROOM - 1) * len(text))]
            try:
                extended_tokens = self._count_tokens(text + extension)
                if abs(self._add_counts(reported_tokens, self._count_tokens(extension)) - extended_tokens) <= (
                    _COUNT_TOLERANCE
                ):
                    self._record_verified(size, reported_tokens, _HEADROOM)
                    return False
                self._min_truncated_size = _HEADROOM * size
            except _PromptRejected:
                is_rejected_when_longer = True
        halves = text[: len(text) // 2], text[len(text) // 2 :]
        min_tokens = (
            self._add_counts(*(self._count_tokens(self._make_uncached(half)) for half in halves)) - _COUNT_TOLERANCE
        )
        if reported_tokens < min_tokens:
            # The prefix cache explains the shortfall only if a new prompt has the full count, and its repeat does not.
            new_text = self._make_uncached(text)
            if not self._count_tokens(new_text) >= min_tokens > self._count_tokens(new_text):
                self._min_size_by_truncated_count[reported_tokens] = size
                return True
            self._omits_cached_tokens = True
        self._record_verified(size, reported_tokens, _HEADROOM if is_rejected_when_longer else 1)
        return False

    def _make_uncached(self, text: str) -> str:
        """A new first line defeats the prefix cache, whose tokens some servers omit from their usage."""
        return f"{next(self._line_numbers)}\n{text}"

    def _add_counts(self, first_count: int, second_count: int) -> int:
        return first_count + second_count - (self._template_tokens or 0)

    def _record_verified(self, size: int, token_count: int, headroom: float) -> None:
        self._verified_size = max(self._verified_size, int(headroom * size))
        self._verified_tokens = max(self._verified_tokens, int(headroom * token_count))
        self._min_ratio = min(self._min_ratio, token_count / size)


class _RecallTest:
    """For a server without usage: asks for a code that the prompt states.

    A weak model also fails that, so truncation is inferred only from reliable recall that stops at a sharp boundary.
    """

    def __init__(self, request_reply: Callable[[str], str]) -> None:
        self._request_reply = request_reply
        self._random = random.Random(0)
        self._positions = list(_MARKER_POSITIONS)  # those from which the model has recalled reliably
        self._verified_size = _CONTROL_SIZE
        self._size_limit: int | None = None

    def is_truncated(self, text: str, size: int) -> bool:
        if size > self._verified_size and self._size_limit is None:
            try:
                self._size_limit = self._test_size(text, int(_HEADROOM * size))
            except _PromptRejected:  # the window ends within the headroom, and the server reports overflows
                self._size_limit = self._test_size(text, int(0.9 * size))
            self._verified_size = int(_HEADROOM * size)
        return self._size_limit is not None and size > self._size_limit

    def _test_size(self, text: str, size: int) -> int | None:
        for position in list(self._positions):
            recalls_code = partial(self._recalls_code, text, position)
            if not any(recalls_code(size) for _ in range(_RECALL_ATTEMPTS)):
                if size_limit := self._find_limit(recalls_code, size):
                    return size_limit
                self._positions.remove(position)
        return None

    def _find_limit(self, recalls_code: Callable[[int], bool], failed_size: int) -> int | None:
        """Returns the largest size that the server does not truncate, or None if the failures are the model's."""
        passed_size = self._verified_size
        if not any(recalls_code(_CONTROL_SIZE) for _ in range(_RECALL_ATTEMPTS)):
            return None
        while failed_size > (1 + _BOUNDARY_PRECISION) * passed_size:
            size = (passed_size + failed_size) // 2
            if any(recalls_code(size) for _ in range(_RECALL_ATTEMPTS)):
                passed_size = size
            else:
                failed_size = size
        # The margin exceeds the variation in the token counts of different codes.
        lower_size, upper_size, failure_count = passed_size - _COUNT_TOLERANCE, failed_size + _COUNT_TOLERANCE, 0
        for _ in range(_CONFIRMATION_TRIALS):
            failure_count += not recalls_code(lower_size)
            if failure_count > 1 or recalls_code(upper_size):
                return None
        return passed_size

    def _recalls_code(self, text: str, position: float, size: int) -> bool:
        code = str(self._random.randrange(1000, 10_000))
        statement = f"The code for my boathouse padlock is {code}.\n"
        question = "\n\nQuestion: What is the code for my boathouse padlock?"
        # The filler is the run's own text, so that it has the same token density, without the question at its end.
        filler = WorldTokenizer().head(
            2 * text[: len(text) * 3 // 4], size - WorldTokenizer().count(statement + question)
        )
        index = int(position * len(filler))
        reply = self._request_reply(f"{filler[:index]}\n{statement}{filler[index:]}{question}".lstrip())
        return code in re.sub(r"\W", "", reply)  # the digits may have separators


def estimate_test_costs(prompt_token_counts: Iterable[int]) -> tuple[int, int, int]:
    """Returns bounds on the tests' requests, prompt tokens and reply tokens, for a server that passes `_CountTest`."""
    max_count_by_level = {
        int(math.log(token_count, _HEADROOM)): token_count
        for token_count in sorted(prompt_token_counts)
        if token_count > _MAX_UNTESTED_SIZE
    }
    request_count = _MAX_REQUESTS_PER_TEST * len(max_count_by_level) + bool(max_count_by_level)
    input_tokens = math.ceil(_MAX_PROMPTS_PER_TEST * sum(max_count_by_level.values()))
    return request_count, input_tokens, request_count * _REPLY_TOKENS
