"""The interface between memories and models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from memspan.backbones.eviction.base import EvictionPolicy
from memspan.events import Reply
from memspan.files import compute_digest
from memspan.specs import Component
from memspan.text.reference_tokenizer import WorldTokenizer

_MAX_COUNT_OVERESTIMATE = 1.5
_DEFAULT_BATCH_TOKENS = 1 << 15

Price = Annotated[float, Field(ge=0)]  # of a million tokens


@dataclass(frozen=True)
class Prompt:
    """One user message. The backbone wraps it in its own chat template."""

    text: str
    cue: str = ""  # the reply continues these words
    max_tokens: int = 128
    stop: tuple[str, ...] = ()
    temperature: float = 0.0
    seed: str = ""

    def prepend_text(self, prefix: str) -> Self:
        return replace(self, text=prefix + self.text)


@dataclass(frozen=True, kw_only=True)
class Completion(Reply):
    work_tokens: float = 0.0  # this reply's share of the tokens that the call had to process
    seconds: float = 0.0


@dataclass(frozen=True)
class TextScore:
    """The log-likelihood of a text that continues a context."""

    log_likelihood: float = 0.0
    span_log_likelihood: float = 0.0  # of the tokens that overlap the requested spans
    token_count: int = 0
    prompt_tokens: int = 0  # all that precede the text
    seconds: float = 0.0
    device: str | None = None
    dtype: str | None = None
    kernel: str | None = None


@dataclass(frozen=True)
class ContextUsage:
    """The size of a context, and the cost of reading its text."""

    text_bytes: int = 0
    state_bytes: int = 0
    tokens: int = 0
    seconds: float = 0.0
    intact_texts: tuple[str, ...] | None = None  # for a bounded cache: the passages that every head still holds


@dataclass(frozen=True)
class CacheSettings:
    """The bound on a KV cache. Every `policy.interval` tokens, and before a question, it is cut to `capacity`."""

    capacity: int  # entries in each KV head of each layer
    policy: EvictionPolicy
    sinks: int = 0  # the first entries, which are never evicted
    bits: int | None = None  # of each stored number; None keeps the model's dtype
    # Rounding in a matrix product depends on its shape, and can decide between two similar scores. Passes therefore
    # have a fixed length and read one history, whatever `chunk`, the checkpoints and the batch are.
    max_pass_tokens: int = 512

    @property
    def key(self) -> str:
        return compute_digest([self.capacity, self.policy.key, self.sinks, self.bits, self.max_pass_tokens])

    @property
    def peak_entry_count(self) -> int:
        """The entries just before an eviction."""
        return self.capacity + self.policy.interval


class Backbone(Component):
    """Only `generate` is required."""

    part_role: ClassVar[str] = "model"
    is_remote: ClassVar[bool] = False  # if so, `generate` is called from several threads, one prompt per call
    can_score: ClassVar[bool] = False
    can_score_text: ClassVar[bool] = False  # if so, its contexts have `use_plain_text` and `score_text`
    can_read: ClassVar[bool] = True  # False for the stub with which a sweep records evidence only
    can_write: ClassVar[bool] = True  # False for a model that can only answer, not take notes or summarise

    def generate(self, prompts: Sequence[Prompt]) -> list[Completion]:
        """Return a completion for each prompt. One that fails or overflows gets a status; it is never truncated."""
        raise NotImplementedError

    def score(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> list[float | None]:
        """Return the log-likelihood of each reply after its prompt."""
        return [None] * len(prompts)

    def open(self) -> "BaseContext":
        return Context(self)

    def explain_unbounded_cache(self) -> str | None:
        """Return the reason why `open_bounded` is unsupported, or None if it is supported."""
        return "only hf: models and the attention twin give access to their KV cache"

    def open_bounded(self, settings: CacheSettings) -> "BaseContext":
        """Return a context whose KV cache evicts entries, so that it can read past the window."""
        raise NotImplementedError

    def predict_bounded_bytes(self, settings: CacheSettings, token_count: int) -> int:
        """Return the `state_bytes` of a bounded context after `token_count` tokens, without loading large weights."""
        raise NotImplementedError

    @property
    def max_window(self) -> int | None:
        """The limit on prompt and reply together, in the model's own tokens, if it is known."""
        return None

    @property
    def has_fixed_state(self) -> bool:
        return False

    @property
    def default_concurrency(self) -> int:
        """The episodes to run at once when `workers` is not given."""
        return 16

    @property
    def max_batch_tokens(self) -> int:
        """The prompt tokens at which the scheduler closes a batch. A killed run loses at most one batch."""
        return _DEFAULT_BATCH_TOKENS

    @property
    def max_cached_tokens(self) -> int | None:
        """The history tokens that all open contexts may hold together; None if their size does not grow."""
        return None

    def count(self, text: str) -> int:
        """Return the model's own tokens in `text`; a slight overestimate where its tokenizer is unknown."""
        return round(WorldTokenizer().count(text) * 1.2)

    def render(self, prompt: Prompt) -> str:
        """Return the exact text that the model is given."""
        return f"{prompt.text}\n{prompt.cue}" if prompt.cue else prompt.text

    def count_required_tokens(self, prompt: Prompt) -> int:
        """Return the tokens of the prompt, its template and the longest reply."""
        return self.count(self.render(prompt)) + self.get_reply_budget(prompt)

    def exceeds_window(self, token_count: float) -> bool:
        """Return whether `token_count` is past the window even if `count` overestimated it."""
        return self.max_window is not None and token_count > _MAX_COUNT_OVERESTIMATE * self.max_window

    def get_reply_budget(self, prompt: Prompt) -> int:
        return prompt.max_tokens

    @property
    def prices(self) -> tuple[float, float] | None:
        """Per million input and output tokens."""
        return None

    def collect_overhead_tokens(self) -> int:
        """Return the tokens used since the last call by requests that belong to no completion."""
        return 0

    def predict_state_bytes(self, token_count: int) -> int | None:
        """Return the size of the cache or state after `token_count` tokens, without loading weights if possible."""
        return None

    def get_metadata(self) -> dict[str, Any]:
        """Return the properties that a report uses, such as the training length."""
        return {"window": self.max_window}


class BaseContext(ABC):
    """The prefix of a user message, shared by many prompts."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone

    @abstractmethod
    def extend(self, text: str) -> None: ...

    @abstractmethod
    def generate(self, suffixes: Sequence[Prompt]) -> list[Completion]:
        """Complete each suffix after the prefix, leaving the context unchanged."""

    def score(self, suffixes: Sequence[Prompt], replies: Sequence[str]) -> list[float | None]:
        return [None] * len(suffixes)

    def use_plain_text(self) -> None:  # noqa: B027 - a context without a chat template has nothing to do
        """Read all text without the chat template. Call this before `extend`."""

    def score_text(self, lead: str, text: str, spans: Sequence[tuple[int, int]]) -> TextScore | None:
        """Score `text` directly after the prefix and `lead`; None on overflow. `spans` are character ranges of it."""
        raise NotImplementedError

    def get_usage(self) -> ContextUsage:
        return ContextUsage()

    def save_state(self) -> bytes | None:
        """Return the serialised context, or None if it is too large to store."""
        return None

    def restore_state(self, saved: bytes) -> None:
        raise NotImplementedError


class Context(BaseContext):
    """The default context. It buffers the text, and sends it again with every prompt."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self._pieces: list[str] = []
        self._byte_count = 0
        self._counted_pieces = self._counted_bytes = self._counted_tokens = 0

    def extend(self, text: str) -> None:
        self._byte_count += len(text.encode(errors="replace"))
        if not self.backbone.exceeds_window(self._counted_tokens):
            self._pieces.append(text)
            if self._byte_count > 2 * self._counted_bytes:
                self.has_overflowed()

    def has_overflowed(self) -> bool:
        """After an overflow no more text is buffered. Counting can cost a request, so it is deferred."""
        if self.backbone.exceeds_window(self._byte_count) and self._counted_pieces < len(self._pieces):
            self._counted_tokens += self.backbone.count("".join(self._pieces[self._counted_pieces :]))
            self._counted_pieces, self._counted_bytes = len(self._pieces), self._byte_count
        return self.backbone.exceeds_window(self._counted_tokens)

    def generate(self, suffixes: Sequence[Prompt]) -> list[Completion]:
        if self.has_overflowed():
            return [Completion(status="overflow")] * len(suffixes)
        return self.backbone.generate(self.build_prompts(suffixes))

    def score(self, suffixes: Sequence[Prompt], replies: Sequence[str]) -> list[float | None]:
        if self.has_overflowed():
            return [None] * len(suffixes)
        return self.backbone.score(self.build_prompts(suffixes), replies)

    def get_usage(self) -> ContextUsage:
        return ContextUsage(text_bytes=self._byte_count)

    def get_text(self) -> str:
        return "".join(self._pieces)

    def build_prompts(self, suffixes: Sequence[Prompt]) -> list[Prompt]:
        prefix = self.get_text()
        return [suffix.prepend_text(prefix) for suffix in suffixes]


class BatchableContext(BaseContext):
    """A context whose model calls the scheduler can batch with those of the backbone's other contexts."""

    cache_copy_count: ClassVar[int] = 1  # the copies of its cache that it holds while it answers

    @property
    @abstractmethod
    def pending_token_count(self) -> int:
        """An estimate of the tokens that the model has not read yet."""

    @property
    @abstractmethod
    def needs_prefill(self) -> bool:
        """Whether the pending text should be read now, to keep memory use flat."""

    @classmethod
    @abstractmethod
    def prefill_batch(cls, contexts: Sequence[Self]) -> list[ContextUsage]:
        """Read each context's pending text, and return its usage."""

    @classmethod
    @abstractmethod
    def generate_batch(cls, requests: Sequence[tuple[Self, Prompt]]) -> list[Completion]:
        """Complete each suffix after its own context."""

    def generate(self, suffixes: Sequence[Prompt]) -> list[Completion]:
        return self.generate_batch([(self, suffix) for suffix in suffixes])

    def get_usage(self) -> ContextUsage:
        return self.prefill_batch([self])[0]


def truncate_at_stop(text: str, stops: Sequence[str]) -> tuple[str, bool]:
    """Return the reply up to its first stop string, and whether there was one. Leading white space is skipped."""
    text = text.lstrip()
    stop_offsets = [offset for stop in stops if (offset := text.find(stop)) >= 0]
    return text[: min(stop_offsets, default=len(text))].rstrip(), bool(stop_offsets)
