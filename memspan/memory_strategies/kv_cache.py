import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from memspan.backbones.base import Backbone, CacheSettings, Prompt
from memspan.backbones.eviction.base import EvictionPolicy
from memspan.errors import InputError
from memspan.events import DEFAULT_REPLY_TOKENS, Answer, EvidenceLoss, Footprint, Question, Session
from memspan.memory_strategies.base import Memory
from memspan.specs import Size, option
from memspan.text.transcript import render

_QUESTION_TOKENS = 512  # of the window, left free for a question when `capacity` is not given
_LOOP_PASS_TOKENS = 128  # each read repeats the unfinished pass, and a closed loop reads at every step

Bits = Annotated[Literal[16, 8, 4, 2], BeforeValidator(int)]


class BoundedKvCache(Memory):
    """The model's KV cache, with entries evicted while it reads. It streams past the model's window."""

    capacity: Size | None = option(None, "entries in each head; by default what fits the memory budget and the window")
    policy: EvictionPolicy = option("window", "which entries to keep", names="policy")
    sinks: Annotated[int, Field(ge=0)] = option(4, "the first entries, which are never evicted")
    bits: Bits | None = option(None, "16, 8, 4 or 2 for each stored number; by default the model's dtype")

    @property
    def miss_cause(self) -> EvidenceLoss:
        return EvidenceLoss.EVICTED

    def prepare(self) -> None:
        if self.capacity is not None and self.capacity <= self.sinks:
            raise InputError(
                f"kv-cache: capacity={self.capacity} must exceed sinks={self.sinks}, or the policy has no effect"
            )

    def unsuited(self, backbone: Backbone) -> str | None:
        if reason := backbone.explain_unbounded_cache():
            return reason
        if self.capacity is None and self._get_window_capacity(backbone) <= self.sinks:
            return f"sinks={self.sinks} leaves no capacity within the model's window of {backbone.max_window:,} tokens"
        return None

    def start(self) -> None:
        settings = self._fit_settings()
        self._context = self.reader.open_context(settings) if settings else None
        self._transcript: list[str] = []

    def write(self, session: Session) -> None:
        if self._context:
            self._context.extend(text := render(session))
            if self.reader.keep_prompts:
                self._transcript.append(text)

    def read(self, questions: Sequence[Question]) -> list[Answer]:
        if self._context is None:
            return [Answer(status="overflow")] * len(questions)
        answers = self.reader.answer_from_context(self._context, questions, "state", "".join(self._transcript))
        intact_texts = self._context.get_usage().intact_texts
        return [replace(answer, intact_texts=intact_texts) for answer in answers]

    def footprint(self) -> Footprint:
        return Footprint(state=self._context.get_usage().state_bytes if self._context else 0)

    def _fit_settings(self) -> CacheSettings | None:
        """Return None if the memory budget cannot hold the sinks and one more entry."""
        backbone, budget = self.reader.backbone, self.reader.memory_budget
        capacity = self.capacity or self._get_window_capacity(backbone)
        settings = CacheSettings(capacity, self.policy, self.sinks, self.bits)
        if self.reader.is_closed_loop:
            settings = replace(settings, max_pass_tokens=_LOOP_PASS_TOKENS)
        if budget is not None:
            fixed_bytes, one_entry_bytes = (backbone.predict_bounded_bytes(settings, count) for count in (0, 1))
            capacity = min(capacity, (budget - fixed_bytes) // (one_entry_bytes - fixed_bytes))
        return replace(settings, capacity=capacity) if capacity > self.sinks else None

    def _get_window_capacity(self, backbone: Backbone) -> int:
        """Leave part of the window, at most half, for an interval, or for a question and its reply."""
        if backbone.max_window is None:
            return sys.maxsize
        question_tokens = _QUESTION_TOKENS + backbone.get_reply_budget(Prompt("", max_tokens=DEFAULT_REPLY_TOKENS))
        return backbone.max_window - min(max(question_tokens, self.policy.interval), backbone.max_window // 2)
