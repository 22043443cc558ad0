"""A history held as a KV cache or a recurrent state."""

import copy
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import safetensors.torch
import torch

from memspan.backbones.base import BatchableContext, Completion, ContextUsage, Prompt, TextScore
from memspan.backbones.local.decoding import (
    NON_FINITE_TOKEN,
    compute_log_likelihoods,
    compute_token_losses,
    generate_tokens,
)
from memspan.backbones.local.engine import Cache, Engine, Tokens, get_common_prefix_length
from memspan.backbones.local.hardware import format_dtype, get_device_name, synchronize_device
from memspan.backbones.local.memory_pressure import retry_on_oom
from memspan.text.token_stream import TokenStream

if TYPE_CHECKING:
    from memspan.backbones.local.backbone import LocalBackbone

_MAX_BUFFERED_CHARACTERS = 1 << 16  # beyond this, text is tokenised at once
_MAX_UNREAD_TOKENS = 1 << 13  # beyond this, a model with no window reads them, so that memory use stays flat
_NON_FINITE_ERROR = "the model gave logits that are not finite; try dtype=float32 or bfloat16"


class LocalContext(BatchableContext):
    """Text is read lazily, so that a history that will overflow never reaches the model."""

    def __init__(self, backbone: "LocalBackbone") -> None:
        super().__init__(backbone)
        self._local_backbone, self._codec, self._window = backbone, backbone.codec, backbone.max_window
        self._stream = TokenStream(self._codec.encode, tail=self._codec.chat.head)
        self._buffered_pieces: list[str] = []
        self._buffered_characters = 0
        self._unstable_text = ""  # the last word, whose escaping can still depend on the text that follows
        self._unread_tokens = list(self._codec.begin)
        self._token_count = len(self._unread_tokens)  # read and unread
        self._cache: Cache | None = None
        self._seconds = 0.0

    @property
    def pending_token_count(self) -> int:
        self._tokenise_buffer()
        return len(self._unread_tokens)

    @property
    def needs_prefill(self) -> bool:
        return self._window is None and len(self._unread_tokens) > _MAX_UNREAD_TOKENS

    def _list_intact_texts(self) -> tuple[str, ...] | None:
        return None

    def extend(self, text: str) -> None:
        self._buffered_pieces.append(text)
        self._buffered_characters += len(text)
        if self._buffered_characters > _MAX_BUFFERED_CHARACTERS:
            self._tokenise_buffer()

    @classmethod
    def prefill_batch(cls, contexts: Sequence[Self]) -> list[ContextUsage]:
        for context in contexts:
            context._tokenise_buffer()
        cls._read_unread_tokens(context for context in contexts if not context._exceeds_window(0))
        return [
            ContextUsage()
            if (state_bytes := context._state_bytes) is None
            else ContextUsage(0, state_bytes, context._token_count, context._seconds, context._list_intact_texts())
            for context in contexts
        ]

    @classmethod
    @torch.inference_mode()
    def generate_batch(cls, requests: Sequence[tuple[Self, Prompt]]) -> list[Completion]:
        completions, suffixes = [], dict[int, list[int]]()
        for index, (context, prompt) in enumerate(requests):
            context._tokenise_buffer()
            suffix = context._stream.peek_tokens(context._codec.chat.render_suffix(prompt, context._unstable_text))
            completions.append(Completion(status="overflow", prompt_tokens=context._token_count + len(suffix)))
            if not context._exceeds_window(len(suffix) + context._codec.chat.get_reply_budget(prompt)):
                suffixes[index] = suffix
        if not suffixes:
            return completions

        contexts, prompts = zip(*(requests[index] for index in suffixes), strict=True)
        engine, codec = contexts[0]._engine, contexts[0]._codec
        start_time, input_work = time.perf_counter(), cls._divide_input_tokens(contexts, list(suffixes.values()))
        cls._read_unread_tokens(contexts)
        caches, inputs = cls._split_suffixes(contexts, list(suffixes.values()))
        replies = retry_on_oom(engine, lambda: generate_tokens(engine, codec, caches, inputs, prompts))
        work_tokens = [input_tokens + len(reply) for input_tokens, reply in zip(input_work, replies, strict=True)]
        seconds_per_token = (time.perf_counter() - start_time) / sum(work_tokens)
        device_name = get_device_name(engine.device)
        for index, prompt, reply, token_count in zip(suffixes, prompts, replies, work_tokens, strict=True):
            has_failed = reply[-1] == NON_FINITE_TOKEN
            completions[index] = replace(
                Completion(status="error", error=_NON_FINITE_ERROR)
                if has_failed
                else codec.make_completion(prompt, reply),
                prompt_tokens=completions[index].prompt_tokens,
                work_tokens=token_count,
                seconds=seconds_per_token * token_count,
                device=device_name,
                dtype=format_dtype(engine.dtype),
                kernel=engine.kernel,
            )
        return completions

    @torch.inference_mode()
    def score(self, suffixes: Sequence[Prompt], replies: Sequence[str]) -> list[float | None]:
        self._tokenise_buffer()
        chat, splits = self._codec.chat, {}
        for index, (prompt, reply) in enumerate(zip(suffixes, replies, strict=True)):
            suffix_text = chat.render_suffix(prompt, self._unstable_text)
            tokens = self._stream.peek_tokens(suffix_text + chat.render_continuation(prompt, reply))
            # A token that spans the boundary belongs to the reply.
            boundary = get_common_prefix_length([self._stream.peek_tokens(suffix_text), tokens[:-1]])
            if not self._exceeds_window(len(tokens)):
                splits[index] = tokens[:boundary], tokens[boundary:]
        if not splits or chat.reasoning_budget:  # a reply's likelihood would depend on reasoning that is not given
            return [None] * len(suffixes)
        self._read_unread_tokens([self])
        caches, inputs = self._split_suffixes([self] * len(splits), [tokens for tokens, _ in splits.values()])
        rows_by_cache, totals = defaultdict(list), dict[int, float]()
        for index, cache, input_tokens in zip(splits, caches, inputs, strict=True):
            rows_by_cache[id(cache)].append((index, cache, input_tokens, splits[index][1]))
        for rows in rows_by_cache.values():
            indices, (cache, *_), cache_inputs, targets = zip(*rows, strict=True)
            score_rows = partial(compute_log_likelihoods, self._engine, cache, cache_inputs, targets)
            totals |= zip(indices, retry_on_oom(self._engine, score_rows), strict=True)
        return list(map(totals.get, range(len(suffixes))))

    def use_plain_text(self) -> None:
        self._codec = self._codec.remove_chat_format()
        self._stream = TokenStream(self._codec.encode)
        self._unread_tokens = list(self._codec.begin)
        self._token_count = len(self._unread_tokens)

    @torch.inference_mode()
    def score_text(self, lead: str, text: str, spans: Sequence[tuple[int, int]]) -> TextScore | None:
        def encode_up_to(offset: int) -> list[int]:
            return self._stream.peek_tokens(self._codec.chat.escape_tokens(self._unstable_text + lead + text[:offset]))

        def find_token_index(offset: int, is_end: bool = False) -> int:
            """A token that crosses `offset` is inside the range that starts or ends there."""
            prefix_tokens = encode_up_to(offset)
            common_length = get_common_prefix_length([prefix_tokens, tokens])
            return common_length + (is_end and common_length < len(prefix_tokens))

        self._tokenise_buffer()
        tokens, start_time = encode_up_to(len(text)), time.perf_counter()
        if self._exceeds_window(len(tokens)):
            return None
        boundary, engine = find_token_index(0), self._engine
        self._read_unread_tokens([self])
        (cache,), inputs = self._split_suffixes([self], [tokens[:boundary]])
        (losses,) = retry_on_oom(engine, lambda: compute_token_losses(engine, cache, inputs, [tokens[boundary:]]))
        span_indices = {
            index - boundary
            for start, end in spans
            for index in range(find_token_index(start), find_token_index(end, is_end=True))
        }
        return TextScore(
            log_likelihood=-float(losses.sum()),
            span_log_likelihood=-float(losses[sorted(span_indices)].sum()),
            token_count=len(losses),
            prompt_tokens=self._token_count + boundary,
            seconds=time.perf_counter() - start_time,
            device=get_device_name(engine.device),
            dtype=format_dtype(engine.dtype),
            kernel=engine.kernel,
        )

    def save_state(self) -> bytes | None:
        self.get_usage()
        tensors = None if self._cache is None else self._engine.export_cache(self._cache)
        if tensors is None:
            return None
        header = [self._stream.tail, self._stream.emitted_ids, self._unstable_text, self._token_count, self._seconds]
        # Cloned, because safetensors refuses tensors that share memory.
        host_tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        return json.dumps(header).encode() + b"\n" + safetensors.torch.save(host_tensors)

    @torch.inference_mode()
    def restore_state(self, saved: bytes) -> None:
        header, _, tensor_bytes = saved.partition(b"\n")
        stream = self._stream
        stream.tail, stream.emitted_ids, self._unstable_text, self._token_count, self._seconds = json.loads(header)
        self._cache = self._engine.import_cache(safetensors.torch.load(tensor_bytes), self._token_count)
        self._buffered_pieces, self._buffered_characters, self._unread_tokens = [], 0, []

    @property
    def _engine(self) -> Engine[Any]:
        return self._local_backbone.engine

    @property
    def _state_bytes(self) -> int | None:
        return self._cache.nbytes if self._cache else None

    @classmethod
    def _split_suffixes(
        cls, contexts: Sequence[Self], suffixes: Sequence[Tokens]
    ) -> tuple[Sequence[Cache], Sequence[Tokens]]:
        rows = retry_on_oom(
            contexts[0]._engine,
            lambda: [context._split_suffix(suffix) for context, suffix in zip(contexts, suffixes, strict=True)],
        )
        return [cache for cache, _ in rows], [tokens for _, tokens in rows]

    def _split_suffix(self, suffix: Tokens) -> tuple[Cache, Tokens]:
        """Return the cache to continue, and the tokens of `suffix` that it has not read."""
        assert self._cache is not None
        return self._cache, suffix

    def _exceeds_window(self, additional_tokens: int) -> bool:
        return self._window is not None and self._token_count + additional_tokens > self._window

    def _tokenise_buffer(self) -> None:
        if not self._buffered_pieces:
            return
        start_time = time.perf_counter()
        text = self._unstable_text + "".join(self._buffered_pieces)
        self._buffered_pieces, self._buffered_characters = [], 0
        stable_length = self._codec.chat.get_stable_prefix_length(text)
        self._unstable_text = text[stable_length:]
        tokens = self._stream.push_text(self._codec.chat.escape_tokens(text[:stable_length]))
        self._unread_tokens += tokens
        self._token_count += len(tokens)
        self._seconds += time.perf_counter() - start_time
        if self._exceeds_window(0):
            self._cache, self._unread_tokens = None, []

    @classmethod
    @torch.inference_mode()
    def _read_unread_tokens(cls, contexts: Iterable[Self]) -> None:
        """One batch can have bounded and unbounded contexts."""
        contexts_by_type: dict[type[Self], list[Self]] = {}
        for context in dict.fromkeys(contexts):
            contexts_by_type.setdefault(type(context), []).append(context)
        for context_type, typed_contexts in contexts_by_type.items():
            context_type._prefill_contexts(typed_contexts)

    @classmethod
    def _prefill_contexts(cls, contexts: Sequence[Self]) -> None:
        """Prefill forks, so that a failed pass leaves each context as it was. Time is divided by token count."""
        stale_contexts = [context for context in contexts if context._unread_tokens or not context._cache]
        if not stale_contexts:
            return
        engine, token_lists = stale_contexts[0]._engine, [context._unread_tokens for context in stale_contexts]

        def prefill_forks() -> list[Cache]:
            # New histories start with the same template, which is read once and then copied.
            new_token_lists = [context._unread_tokens for context in stale_contexts if not context._cache]
            shares_template = len(new_token_lists) > 1 and engine.bytes_per_token
            template_length = get_common_prefix_length(new_token_lists) if shares_template else 0
            template_cache = engine.create_cache()
            if template_length:
                engine.prefill([template_cache], [new_token_lists[0][:template_length]])
            forks = [
                context._cache.fork() if context._cache else copy.deepcopy(template_cache) for context in stale_contexts
            ]
            engine.prefill(
                forks,
                [context._unread_tokens[0 if context._cache else template_length :] for context in stale_contexts],
            )
            synchronize_device(engine.device)
            return forks

        start_time = time.perf_counter()
        caches = retry_on_oom(engine, prefill_forks)
        seconds_per_token = (time.perf_counter() - start_time) / max(sum(map(len, token_lists)), 1)
        for context, cache in zip(stale_contexts, caches, strict=True):
            context._seconds += seconds_per_token * len(context._unread_tokens)
            context._cache, context._unread_tokens = cache, []

    @classmethod
    def _divide_input_tokens(cls, contexts: Sequence[Self], suffixes: Sequence[list[int]]) -> list[float]:
        """Return the tokens that each row has to read, with those that a context's rows share divided among them."""
        suffixes_by_context = defaultdict(list)
        for context, suffix in zip(contexts, suffixes, strict=True):
            suffixes_by_context[context].append(suffix[:-1])
        adjustments = {}
        for context, context_suffixes in suffixes_by_context.items():
            common_length = get_common_prefix_length(context_suffixes)
            adjustments[context] = (len(context._unread_tokens) + common_length) / len(context_suffixes) - common_length
        return [len(suffix) + adjustments[context] for context, suffix in zip(contexts, suffixes, strict=True)]
