from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal

from memspan.backbones.base import Backbone
from memspan.events import EvidenceLoss, Excerpt, Footprint, Question, Session
from memspan.memory_strategies import templates
from memspan.memory_strategies.base import count_text_bytes
from memspan.memory_strategies.text_memory import Recall, TextMemory
from memspan.specs import Size, option
from memspan.text.transcript import render

_HEAD_FRACTIONS = {"newest": 0.0, "oldest": 1.0, "ends": 0.5}  # of the window, by the value of `keep`
_MAX_UNTRIMMED_CHARACTERS_PER_TOKEN = 64
_GAP_MARKER = "\n[...]\n"


class Truncate(TextMemory):
    """A window of the history, re-encoded at each checkpoint."""

    window: Size | None = option(None, "reference tokens to keep; by default all that fit the window and the budget")
    keep: Literal["newest", "oldest", "ends"] = option("newest", "which part; ends is half of each")

    fits_own_excerpts: ClassVar[bool] = True

    @property
    def miss_cause(self) -> EvidenceLoss:
        return EvidenceLoss.NEVER_STORED if self.keep == "oldest" else EvidenceLoss.EVICTED

    def render_templates(self) -> dict[str, str]:
        return super().render_templates() | {"gap_marker": _GAP_MARKER}

    def unsuited(self, backbone: Backbone) -> str | None:
        if self.window or backbone.max_window:
            return None
        return "the model has no window; set truncate,window=N or the model's window="

    def start(self) -> None:
        window_tokens = self.window or self.reader.backbone.max_window or 0
        if not self.window and (max_tokens := self.reader.max_recalled_tokens) is not None:
            window_tokens = min(window_tokens, max(max_tokens, 1))  # a budget that holds no token is an overflow
        self._count_tokens = self.reader.yardstick.count if self.window else self.reader.backbone.count
        self._remaining_head_budget = int(window_tokens * _HEAD_FRACTIONS[self.keep])
        self._tail_budget = window_tokens - self._remaining_head_budget
        self._head_texts: list[str] = []
        self._tail_texts: list[str] = []
        self._untrimmed_characters = 0
        self._has_gap = False
        self._window_text: str | None = None  # cached until the next write
        self._fitted_texts: dict[int, str] = {}  # likewise, by token budget

    def write(self, session: Session) -> None:
        text, self._window_text, self._fitted_texts = render(session), None, {}
        if head_budget := self._remaining_head_budget:
            token_count = self._count_tokens(text)
            prefix = text if token_count <= head_budget else self._truncate_text(text, head_budget, keep_tail=False)
            self._head_texts.append(prefix)
            self._remaining_head_budget, text = max(head_budget - token_count, 0), text[len(prefix) :]
        if text:
            self._tail_texts.append(text)
            self._untrimmed_characters += len(text)
        if self._untrimmed_characters > _MAX_UNTRIMMED_CHARACTERS_PER_TOKEN * self._tail_budget:
            self._trim_tail()

    def _trim_tail(self) -> int:
        """Drop the sessions that are entirely outside the window, and return the token count of the remainder.

        Counting runs infrequently and from the newest session, so most of a long history is never tokenised.
        """
        token_count = retained_count = 0
        while token_count < self._tail_budget and retained_count < len(self._tail_texts):
            retained_count += 1
            token_count += self._count_tokens(self._tail_texts[-retained_count])
        self._has_gap |= retained_count < len(self._tail_texts)
        del self._tail_texts[: len(self._tail_texts) - retained_count]
        self._untrimmed_characters = 0
        return token_count

    def recall(self, question: Question) -> list[Excerpt]:
        text = self._get_window_text()
        token_budget = self.reader.get_token_budget(templates.build_question_suffix(question))
        if token_budget is None:
            return [Excerpt(text)]
        if token_budget not in self._fitted_texts:
            fitted_text = self.reader.find_longest_fit(partial(self._slice_text, text), len(text), token_budget)
            self._fitted_texts[token_budget] = fitted_text or text  # if nothing fits, the answer is an overflow
        return [Excerpt(self._fitted_texts[token_budget])]

    def recall_batch(self, questions: Sequence[Question]) -> list[Recall]:
        candidates = [Excerpt(self._get_window_text())] if self.window else []
        return [replace(recall, candidates=candidates) for recall in super().recall_batch(questions)]

    def footprint(self) -> Footprint:
        return Footprint(text=count_text_bytes(self._get_window_text()))

    def _get_window_text(self) -> str:
        if self._window_text is None:
            excess_tokens, tail_texts = self._trim_tail() - self._tail_budget, self._tail_texts.copy()
            if excess_tokens > 0:
                max_tokens = self._count_tokens(tail_texts[0]) - excess_tokens
                tail_texts[0] = self._truncate_text(tail_texts[0], max_tokens, keep_tail=True)
            separator = _GAP_MARKER if self._head_texts and (self._has_gap or excess_tokens > 0) else ""
            self._window_text = "".join([*self._head_texts, separator, *tail_texts])
        return self._window_text

    def _truncate_text(self, text: str, max_tokens: int, keep_tail: bool) -> str:
        if self.window:
            return (self.reader.yardstick.tail if keep_tail else self.reader.yardstick.head)(text, max_tokens)
        return self.reader.find_longest_fit(
            lambda length: text[len(text) - length :] if keep_tail else text[:length], len(text), max_tokens
        )

    def _slice_text(self, text: str, length: int) -> str:
        """Return `length` characters of `text`, divided between its head and tail according to `keep`."""
        if length == len(text):
            return text
        head_length = int(length * _HEAD_FRACTIONS[self.keep])
        return text[:head_length] + (_GAP_MARKER if head_length else "") + text[len(text) - (length - head_length) :]
