"""The token-level interface of a local model. KV caches and recurrent states share it."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from memspan.backbones.local.hardware import BatchLimits

type Tokens = Sequence[int]

_MAX_UNCONDITIONAL_PADDING = 4096  # tokens; beyond this, a batch's padding may not exceed half of its real tokens


class Cache(ABC):
    """What a model retains of the tokens that it has read."""

    position: int  # the tokens read, which is the position of the next token

    @property
    @abstractmethod
    def entry_count(self) -> int:
        """The tokens that have an entry of their own; 0 for a fixed-size state."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def fork(self) -> Self:
        """Return a cache that can be prefilled without changing this one.

        The two may share storage, so a fork is valid only until a later fork, or this cache, is prefilled.
        """


@dataclass(frozen=True)
class Continuation[CacheType: Cache]:
    """One row of a batch: `tokens` after `cache`, unseen by the other rows."""

    cache: CacheType
    tokens: Tokens
    max_new_tokens: int = 0
    logit_count: int = 1  # logits are returned for this many final tokens


class Batch(ABC):
    """Rows that decode together."""

    logits: Tensor  # (the sum of the rows' `logit_count`, vocabulary), in row order
    # For an engine that cannot pad: each row's tokens that `start_batch` has not read. The caller feeds them to
    # `advance`, while shorter rows already decode, and ignores the row's logits until none is left.
    unread_tokens: Sequence[Tokens] = ()
    # Finished rows keep decoding until the active share falls to this, because removing them has a cost.
    compaction_threshold = 0.85

    @abstractmethod
    def advance(self, tokens: Tensor) -> Tensor:
        """Read one token for each row, and return the next logits, which are valid until the next call.

        A finished row may be advanced past its `max_new_tokens`; its logits are then ignored.
        """

    @abstractmethod
    def select_rows(self, row_indices: list[int]) -> None:
        """Keep only these rows, which are in ascending order."""


class Engine[CacheType: Cache](ABC):
    """Call its methods under `torch.inference_mode()`."""

    kernel: str  # names the code that computes the sequence mixing; stored with each answer
    bytes_per_token = 0  # the growth of a cache; 0 for a fixed-size state

    def __init__(self, device: torch.device, dtype: torch.dtype, vocabulary_size: int, limits: BatchLimits) -> None:
        self.device, self.dtype, self.vocabulary_size, self.limits = device, dtype, vocabulary_size, limits

    @property
    def max_length_difference(self) -> float:
        """Between the token counts of a batch's rows. A negative value allows only one row."""
        return math.inf

    @abstractmethod
    def create_cache(self) -> CacheType:
        """Return a cache at position 0."""

    @abstractmethod
    def prefill(self, caches: Sequence[CacheType], token_lists: Sequence[Tokens]) -> None:
        """Advance each cache in place by its tokens, which may be none. After an exception the caches are invalid."""

    @abstractmethod
    def start_batch(self, continuations: Sequence[Continuation[CacheType]]) -> Batch:
        """Read each row's tokens, leaving the caches unchanged. Rows with the same cache are adjacent."""

    @abstractmethod
    def estimate_row_bytes(self, continuation: Continuation[CacheType]) -> int:
        """Return the memory that the row adds to a batch. Every row is assumed to be padded to the largest."""

    def export_cache(self, cache: CacheType) -> dict[str, Tensor] | None:
        """Return the tensors of a fixed-size state, under the names that the store format fixes, or None."""
        return None

    def import_cache(self, tensors: dict[str, Tensor], position: int) -> CacheType:
        raise NotImplementedError

    def iter_batches(self, continuations: Sequence[Continuation[CacheType]]) -> Iterator[tuple[list[int], Batch]]:
        """Yield batches that fit `limits.batch_memory`, each with the indices of its rows in `continuations`."""
        rows = self._prefill_common_prefixes(continuations)
        cache_order = {id(row.cache): index for index, row in enumerate(rows)}
        for indices in self._group_rows(rows):
            indices.sort(key=lambda index: (cache_order[id(rows[index].cache)], index))
            yield indices, self.start_batch([rows[index] for index in indices])

    def _prefill_common_prefixes(self, rows: Sequence[Continuation[CacheType]]) -> list[Continuation[CacheType]]:
        """Read once, into a fork, the leading tokens that all rows of a cache share."""
        forked_rows, forks, prefixes = list(rows), [], []
        for indices in group_indices_by_cache(rows):
            first_row, cache_rows = rows[indices[0]], [rows[index] for index in indices]
            length = get_common_prefix_length([row.tokens[: len(row.tokens) - row.logit_count] for row in cache_rows])
            forks.append(first_row.cache.fork())
            prefixes.append(first_row.tokens[:length])
            for index in indices:
                forked_rows[index] = replace(rows[index], cache=forks[-1], tokens=rows[index].tokens[length:])
        self.prefill(forks, prefixes)
        return forked_rows

    def _group_rows(self, rows: Sequence[Continuation[CacheType]]) -> Iterator[list[int]]:
        """Yield runs of row indices, from short rows to long."""
        indices, token_count, max_row_bytes = list[int](), 0, 0
        for index in sorted(range(len(rows)), key=lambda index: len(rows[index].tokens)):
            row, row_count = rows[index], len(indices) + 1
            row_bytes = self.estimate_row_bytes(row) + row.logit_count * self.vocabulary_size * torch.float32.itemsize
            token_count, max_row_bytes = token_count + len(row.tokens), max(max_row_bytes, row_bytes)
            padding = row_count * len(row.tokens) - token_count
            is_too_padded = padding > max(token_count // 2, _MAX_UNCONDITIONAL_PADDING)
            is_too_long = indices and len(row.tokens) - len(rows[indices[0]].tokens) > self.max_length_difference
            if indices and (is_too_padded or is_too_long or row_count * max_row_bytes > self.limits.batch_memory):
                yield indices
                indices, token_count, max_row_bytes = [], len(row.tokens), row_bytes
            indices.append(index)
        if indices:
            yield indices


def group_indices_by_cache(rows: Sequence[Continuation[Any]]) -> list[list[int]]:
    indices_by_cache = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_cache[id(row.cache)].append(index)
    return list(indices_by_cache.values())


def get_common_prefix_length(sequences: Sequence[Tokens]) -> int:
    first, last = min(map(list, sequences)), max(map(list, sequences))  # in lexicographic order
    return next((index for index, token in enumerate(first) if token != last[index]), len(first))
