from collections.abc import Sequence
from typing import ClassVar

from memspan.backbones.base import Backbone, BaseContext, Completion, ContextUsage, Price, Prompt
from memspan.errors import CallFailed
from memspan.specs import Size, option
from memspan.text.reference_tokenizer import WorldTokenizer


class NoReader(Backbone):
    """No model at all: a sweep records only whether the evidence would reach a reader."""

    window: Size | None = option(None, "the window of the intended reader")
    price_in: Price | None = option(None, "the intended reader's, per million prompt tokens", identity=False)

    can_read: ClassVar[bool] = False
    can_write: ClassVar[bool] = False

    @property
    def max_window(self) -> int | None:
        return self.window

    @property
    def prices(self) -> tuple[float, float] | None:
        return None if self.price_in is None else (self.price_in, 0)

    def count(self, text: str) -> int:
        return WorldTokenizer().count(text)

    def generate(self, prompts: Sequence[Prompt]) -> list[Completion]:
        raise CallFailed("the strategy calls a model, and --model none is no model; name one")

    def open(self) -> BaseContext:
        return _CountingContext(self)


class _CountingContext(BaseContext):
    """Counts text without buffering it."""

    _token_count = _byte_count = 0

    def extend(self, text: str) -> None:
        self._token_count += self.backbone.count(text)
        self._byte_count += len(text.encode(errors="replace"))

    def generate(self, suffixes: Sequence[Prompt]) -> list[Completion]:
        window, completions = self.backbone.max_window, []
        for suffix in suffixes:
            required_tokens = self._token_count + self.backbone.count_required_tokens(suffix)
            overflows = window is not None and required_tokens > window
            prompt_tokens = required_tokens - suffix.max_tokens
            completions.append(Completion(status="overflow" if overflows else "ok", prompt_tokens=prompt_tokens))
        return completions

    def get_usage(self) -> ContextUsage:
        return ContextUsage(text_bytes=self._byte_count)
