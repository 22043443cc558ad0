"""What each token attends to in one forward pass. Tokens of all histories and rows are packed into one sequence."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from memspan.backbones.local.attention.kernels import AttentionKernel, merge_results
from memspan.backbones.local.attention.kv_cache import KvBuffer, KvCache
from memspan.backbones.local.attention.row_layout import RowLayout
from memspan.backbones.local.torch_internals import AttentionResult


class PrefillComplete(Exception):
    """Ends a pass that returns no logits, as soon as the last layer's keys and values are stored."""


class AttentionPass(ABC):
    @abstractmethod
    def attend(self, layer_index: int, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Store the new keys and values, and return the attention output. All are (tokens, heads, size)."""


@dataclass
class PrefillPass(AttentionPass):
    """Appends `token_counts[i]` tokens to `caches[i]`."""

    kernel: AttentionKernel
    caches: Sequence[KvCache]
    token_counts: Sequence[int]
    last_layer_index: int

    def attend(self, layer_index: int, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        outputs = []
        for cache, (start, end) in zip(self.caches, pairwise([0, *accumulate(self.token_counts)]), strict=True):
            new_entries = keys[start:end], values[start:end]
            for stored, new in zip(cache.buffer.get_layer(layer_index, keys, values), new_entries, strict=True):
                stored[cache.row, cache.slot_count : cache.slot_count + len(new)] = new
            if layer_index == self.last_layer_index:
                continue
            result = self.kernel.attend_causally(query[start:end], *new_entries, scale)
            for prefix in (cache, cache.parent):
                if prefix and prefix.slot_count:
                    prefix_result = self.kernel.attend_to_prefix(
                        query[start:end], *prefix.get_entries(layer_index), scale
                    )
                    result = merge_results(result, prefix_result)
            outputs.append(result[0])
        if layer_index == self.last_layer_index:
            raise PrefillComplete
        return _concatenate_tensors(outputs)


@dataclass
class RowPass(AttentionPass):
    """Appends tokens to some rows of a batch. All rows of one history read it together, in one unmasked call."""

    kernel: AttentionKernel
    buffer: KvBuffer
    rows: slice
    layout: RowLayout
    histories: Sequence[tuple[KvCache, int]]  # each with the token count of its rows, in row order

    def attend(self, layer_index: int, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        layout = self.layout = self.layout.move_to(query.device)
        row_keys, row_values = (tensor[self.rows] for tensor in self.buffer.get_layer(layer_index, keys, values))
        row_keys.index_put_((layout.token_rows, layout.token_slots), keys)
        row_values.index_put_((layout.token_rows, layout.token_slots), values)
        row_result = self.kernel.attend_in_rows(query, row_keys, row_values, scale, layout)
        if not any(history.slot_count for history, _ in self.histories):
            return row_result[0]
        queries = query.split([token_count for _, token_count in self.histories])
        history_results = [
            self._attend_to_history(layer_index, history_query, history, scale, values.shape[-1])
            for history_query, (history, _) in zip(queries, self.histories, strict=True)
        ]
        outputs, log_sums = map(_concatenate_tensors, zip(*history_results, strict=True))
        return merge_results(row_result, (outputs, log_sums))[0]

    def _attend_to_history(
        self, layer_index: int, query: Tensor, history: KvCache, scale: float, value_size: int
    ) -> AttentionResult:
        if history.slot_count:
            return self.kernel.attend_to_prefix(query, *history.get_entries(layer_index), scale)
        return query.new_zeros(*query.shape[:2], value_size), query.new_full(
            query.shape[:2], -torch.inf, dtype=torch.float32
        )


def _concatenate_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
