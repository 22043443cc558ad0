"""The engine for a model whose state belongs to another library, and can only be copied."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from memspan.backbones.local.engine import Batch, Cache, Continuation, Engine, Tokens, group_indices_by_cache
from memspan.backbones.local.hardware import BatchLimits

_MAX_STEPPED_TOKENS = 48  # a row reads its excess over the shortest row one token at a time


@dataclass(eq=False)
class OpaqueCache(Cache):
    state: Any = None  # None until the library creates it
    position: int = 0
    is_fixed_size: bool = False

    @property
    def entry_count(self) -> int:
        return 0 if self.is_fixed_size else self.position

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in iter_tensors(self.state) if tensor.is_floating_point())

    def fork(self) -> Self:
        # Only a deep copy is right for every state: cropping cannot undo a recurrent or a sliding layer.
        return copy.deepcopy(self)


class ForkingEngine(Engine[OpaqueCache]):
    """Padding would change a recurrent state, so the rows of a batch share one history and advance in lockstep."""

    has_fixed_state = False
    supports_batches = False

    @property
    def max_length_difference(self) -> float:
        return _MAX_STEPPED_TOKENS if self.supports_batches else -1

    def __init__(self, device: torch.device, dtype: torch.dtype, vocabulary_size: int, limits: BatchLimits) -> None:
        # While a history is prefilled, its cache exists twice.
        super().__init__(device, dtype, vocabulary_size, replace(limits, history_memory=limits.history_memory // 2))

    @abstractmethod
    def run_model(self, cache: OpaqueCache, tokens: Tensor, positions: Tensor, logit_count: int) -> Tensor:
        """Advance `cache.state` by `tokens`, of shape (rows, time). Return logits for the last `logit_count`."""

    def select_state_rows(self, cache: OpaqueCache, row_indices: Tensor) -> None:
        """Required if `supports_batches`. An index may repeat."""
        raise NotImplementedError

    def create_cache(self) -> OpaqueCache:
        return OpaqueCache(is_fixed_size=self.has_fixed_state)

    def prefill(self, caches: Sequence[OpaqueCache], token_lists: Sequence[Tokens]) -> None:
        for cache, tokens in zip(caches, token_lists, strict=True):
            self.read_tokens(cache, torch.tensor([tokens], device=self.device), logit_count=0)

    def read_tokens(self, cache: OpaqueCache, tokens: Tensor, logit_count: int) -> list[Tensor]:
        """Read `tokens` in chunks, and return the logits of the last `logit_count`, in pieces."""
        (row_count, token_count), logits = tokens.shape, []
        step_size = max(self.limits.chunk // row_count, 1)
        for start in range(0, token_count, step_size):
            end = min(start + step_size, token_count)
            step_logit_count = end - max(token_count - logit_count, start)
            positions = torch.arange(cache.position, cache.position + end - start, device=self.device)
            step_logits = self.run_model(
                cache, tokens[:, start:end], positions.expand(row_count, -1), max(step_logit_count, 1)
            )
            logits += [step_logits] if step_logit_count > 0 else []
            cache.position += end - start
        return logits

    def start_batch(self, continuations: Sequence[Continuation[OpaqueCache]]) -> Batch:
        return _LockstepBatch(self, continuations)

    def iter_batches(self, continuations: Sequence[Continuation[OpaqueCache]]) -> Iterator[tuple[list[int], Batch]]:
        """One history at a time, so that only one is copied."""
        for history_indices in group_indices_by_cache(continuations):
            for positions, batch in super().iter_batches([continuations[index] for index in history_indices]):
                yield [history_indices[position] for position in positions], batch
                del batch

    def estimate_row_bytes(self, continuation: Continuation[OpaqueCache]) -> int:
        new_bytes = (len(continuation.tokens) + continuation.max_new_tokens) * self.bytes_per_token
        return 2 * (continuation.cache.nbytes + new_bytes)  # a step can hold the old state and the new

    def export_cache(self, cache: OpaqueCache) -> dict[str, Tensor] | None:
        if not (self.has_fixed_state and cache.nbytes):
            return None
        return {str(index): tensor for index, tensor in enumerate(iter_tensors(cache.state))}

    def import_cache(self, tensors: dict[str, Tensor], position: int) -> OpaqueCache:
        cache = self.create_cache()
        self.prefill([cache], [[0]])  # the library allocates its state when it first reads
        for index, tensor in enumerate(iter_tensors(cache.state)):
            tensor.copy_(tensors[str(index)])
        cache.position = position
        return cache


class _LockstepBatch(Batch):
    def __init__(self, engine: ForkingEngine, rows: Sequence[Continuation[OpaqueCache]]) -> None:
        self._engine, self._cache = engine, rows[0].cache.fork()
        if len(rows) > 1:
            engine.select_state_rows(self._cache, torch.zeros(len(rows), dtype=torch.long, device=engine.device))
        # A finished row stays at its last position, since a model may have none beyond it.
        last_positions = [self._cache.position + len(row.tokens) + row.max_new_tokens - 1 for row in rows]
        self._last_positions = torch.tensor(last_positions, device=engine.device)
        lengths = [len(row.tokens) for row in rows]
        if any(row.max_new_tokens for row in rows):
            self.unread_tokens = [row.tokens[min(lengths) :] for row in rows]
            tokens = torch.tensor([row.tokens[: min(lengths)] for row in rows], device=engine.device)
            self.logits = engine.read_tokens(self._cache, tokens, logit_count=1)[0][:, 0]
        else:  # the state is discarded after scoring, so padding on the right is harmless
            padded_rows = [[*row.tokens, *[0] * (max(lengths) - len(row.tokens))] for row in rows]
            first_index = min(len(row.tokens) - row.logit_count for row in rows)
            tokens = torch.tensor(padded_rows, device=engine.device)
            logits = torch.cat(engine.read_tokens(self._cache, tokens, max(lengths) - first_index), 1)
            self.logits = torch.cat(
                [logits[index, : len(row.tokens) - first_index][-row.logit_count :] for index, row in enumerate(rows)]
            )

    def advance(self, tokens: Tensor) -> Tensor:
        positions = self._last_positions.clamp(max=self._cache.position)
        logits = self._engine.run_model(self._cache, tokens.to(self._engine.device)[:, None], positions[:, None], 1)
        self._cache.position += 1
        return logits[:, 0]

    def select_rows(self, row_indices: list[int]) -> None:
        self._engine.select_state_rows(self._cache, torch.tensor(row_indices, device=self._engine.device))
        self._last_positions = self._last_positions[row_indices]


def iter_tensors(state: Any) -> Iterator[Tensor]:
    """Yield the tensors of a state, however its library nests them."""
    if isinstance(state, Tensor):
        yield state
    elif isinstance(state, list | tuple):
        for item in state:
            yield from iter_tensors(item)
    elif isinstance(state, dict):
        yield from iter_tensors(list(state.values()))
    elif hasattr(state, "__dict__") and not callable(state):
        yield from iter_tensors(vars(state))
