"""A history held as a bounded KV cache."""

import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self, cast, override
from weakref import WeakValueDictionary

from memspan.backbones.base import CacheSettings
from memspan.backbones.local.attention.kv_cache import KvCache
from memspan.backbones.local.attention.kv_engine import KvEngine
from memspan.backbones.local.bounded.cache import BoundedCache
from memspan.backbones.local.context import LocalContext
from memspan.backbones.local.engine import Cache, Tokens, get_common_prefix_length
from memspan.backbones.local.hardware import synchronize_device
from memspan.backbones.local.memory_pressure import retry_on_oom

if TYPE_CHECKING:
    from memspan.backbones.local.backbone import LocalBackbone

_MAX_UNREAD_TOKENS = 1 << 15  # beyond this they are read, so that memory use stays flat


class BoundedContext(LocalContext):
    """The stream advances by whole passes only. A question is answered from a fork of it, which has read the rest of
    the history and was then cut to the capacity. So an answer depends on the history's text and on nothing else.

    The token stream withholds the history's last tokens, its "tail", since later text can change them. The fork reads
    them too: as part of the question they would be remembered in excess of the capacity.
    """

    cache_copy_count: ClassVar[int] = 3  # the stream's, the fork, and the fork unpacked

    def __init__(self, backbone: "LocalBackbone", settings: CacheSettings) -> None:
        super().__init__(backbone)
        self._settings = settings
        self._stream_cache: BoundedCache | None = None
        self._remainder: list[int] = []  # the tokens after the last whole pass
        self._tail: list[int] = []
        self._answer_cache: BoundedCache | None = None
        self._unpacked_caches = WeakValueDictionary[int, KvCache]()  # by tail length, while a call uses them

    @property
    @override
    def needs_prefill(self) -> bool:
        return len(self._unread_tokens) > _MAX_UNREAD_TOKENS

    @property
    @override
    def _state_bytes(self) -> int | None:
        return self._answer_cache.nbytes if self._answer_cache else None

    @override
    def _list_intact_texts(self) -> tuple[str, ...] | None:
        return tuple(map(self._codec.decode, self._answer_cache.list_intact_runs())) if self._answer_cache else None

    @override
    def _tokenise_buffer(self) -> None:
        if not self._buffered_pieces:
            return
        self._answer_cache = None
        self._unpacked_caches.clear()
        super()._tokenise_buffer()
        texts = (self._codec.chat.escape_tokens(self._unstable_text + suffix) for suffix in ("", "\n"))
        tail, continued_tail = map(self._stream.peek_tokens, texts)
        # A question starts with a newline, which can merge with the last token.
        self._tail = tail[: get_common_prefix_length([tail, continued_tail])]
        if self._exceeds_window(0):
            self._stream_cache, self._remainder = None, []

    @override
    def _exceeds_window(self, additional_tokens: int) -> bool:
        """`additional_tokens` include the tail. The window limits the entries held, not the tokens read."""
        if self._window is None:
            return False
        tail_length = min(len(self._tail), additional_tokens)
        history_length = self._token_count + tail_length
        question_end = min(history_length, self._settings.capacity) + additional_tokens - tail_length
        return max(question_end, min(history_length, self._settings.peak_entry_count)) > self._window

    @classmethod
    @override
    def _prefill_contexts(cls, contexts: Sequence[Self]) -> None:
        for context in contexts:
            if context._answer_cache is None:
                engine, start_time = context._engine, time.perf_counter()
                retry_on_oom(engine, context._read_whole_passes)
                context._answer_cache = retry_on_oom(engine, partial(context._build_answer_cache, len(context._tail)))
                synchronize_device(engine.device)
                context._seconds += time.perf_counter() - start_time

    @override
    def _split_suffix(self, suffix: Tokens) -> tuple[Cache, Tokens]:
        tail_length = get_common_prefix_length([self._tail, suffix[:-1]])
        if (cache := self._unpacked_caches.get(tail_length)) is None:
            # The first characters of a suffix can change the tail's tokens, though no strategy's question does.
            answer_cache = self._answer_cache if tail_length == len(self._tail) else None
            cache = (answer_cache or self._build_answer_cache(tail_length)).unpack_cache()
            self._unpacked_caches[tail_length] = cache
        return cache, suffix[tail_length:]

    def _read_whole_passes(self) -> None:
        """Progress is kept after each pass. At least one token remains, so that the fork has a final pass."""
        self._remainder, self._unread_tokens = self._remainder + self._unread_tokens, []
        self._stream_cache = self._stream_cache or BoundedCache.create_empty(
            cast(KvEngine, self._engine), self._settings
        )
        while len(self._remainder) > (pass_length := self._stream_cache.pass_length):
            self._stream_cache = self._stream_cache.read_pass(self._remainder[:pass_length])
            del self._remainder[:pass_length]

    def _build_answer_cache(self, tail_length: int) -> BoundedCache:
        assert self._stream_cache is not None
        return self._stream_cache.read_final_tokens(self._remainder + self._tail[:tail_length])
