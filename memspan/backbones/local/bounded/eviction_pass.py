"""One forward pass that reads several eviction intervals.

A layer's cache depends only on that layer's inputs. So the linear layers read all of the pass's tokens in one matrix
product, and only attention proceeds interval by interval.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from memspan.backbones.base import CacheSettings
from memspan.backbones.eviction.base import CacheEntries
from memspan.backbones.local.attention.kernels import merge_results
from memspan.backbones.local.attention.passes import PrefillComplete, PrefillPass
from memspan.backbones.local.bounded.entries import (
    TAGS,
    EntryFormat,
    StoredEntries,
    concatenate_entries,
    select_entries,
)
from memspan.errors import CallFailed

_ATTENTION_BLOCK_QUERIES = 128


@dataclass(frozen=True)
class Step:
    tokens: slice  # of the pass
    prefix_count: int  # the entries before the step, which is the position of its first token
    evicted_count: int  # before the step
    evicts: bool


@dataclass(kw_only=True)
class EvictionPass(PrefillPass):
    """Replaces each item of `layers`. `caches` has one item, for any state that the model keeps besides entries."""

    settings: CacheSettings
    formats: Sequence[EntryFormat]
    layers: list[StoredEntries]
    steps: Sequence[Step]
    tags: Tensor  # one for each token
    nan_flags: list[Tensor] = field(default_factory=list)  # read after the pass, because that waits for the device

    def attend(self, layer_index: int, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        entry_format, entries, outputs = self.formats[layer_index], self.layers[layer_index], []
        is_last_layer = layer_index == self.last_layer_index
        for step in self.steps:
            step_query, step_keys, step_values = query[step.tokens], keys[step.tokens], values[step.tokens]
            new_entries = entry_format.encode_entries(step_keys, step_values, step.prefix_count)
            new_entries[TAGS] = self.tags[step.tokens].to(keys.device).expand(keys.shape[1], -1)
            entries = concatenate_entries(entries, new_entries)
            all_keys, all_values = entry_format.decode_entries(entries, step.evicted_count)
            if not is_last_layer:
                result = self.kernel.attend_causally(step_query, step_keys, step_values, scale)
                if step.prefix_count:
                    prefix_keys, prefix_values = (
                        tensor[:, : step.prefix_count].transpose(0, 1).to(query.dtype)
                        for tensor in (all_keys, all_values)
                    )
                    prefix_result = self.kernel.attend_to_prefix(step_query, prefix_keys, prefix_values, scale)
                    result = merge_results(result, prefix_result)
                outputs.append(result[0])
            if "attention" in entries:
                entries["attention"] += sum_attention_weights(step_query, all_keys.float(), scale)
            if step.evicts:
                candidates = CacheEntries(
                    all_keys.float(), all_values.float(), entries.get("attention"), layer_index, self.settings.capacity
                )
                scores = compute_scores(self.settings, candidates)
                self.nan_flags.append(scores.isnan().any())
                entries = select_entries(entries, select_kept_indices(self.settings, scores))
        self.layers[layer_index] = entries
        if is_last_layer:
            raise PrefillComplete
        return torch.cat(outputs)


def plan_steps(
    settings: CacheSettings, token_count: int, entry_count: int, new_count: int, is_final: bool, is_lossless: bool
) -> Iterator[Step]:
    """Split `new_count` tokens at the multiples of the interval. With `is_final`, the last step evicts too.

    A lossless cache needs no split where nothing is evicted.
    """
    interval, start = settings.policy.interval, 0
    for end in [*range(interval - token_count % interval, new_count, interval), new_count]:
        is_last, total_count = end == new_count, entry_count + end - start
        is_due = (token_count + end) % interval == 0 or (is_last and is_final)
        evicts = is_due and total_count > settings.capacity
        if evicts or is_last or not is_lossless:
            yield Step(slice(start, end), entry_count, token_count + start - entry_count, evicts)
            start, entry_count = end, settings.capacity if evicts else total_count


def compute_scores(settings: CacheSettings, entries: CacheEntries) -> Tensor:
    scores, expected_shape = settings.policy.score_entries(entries), tuple(entries.keys.shape[:2])
    if not isinstance(scores, Tensor) or scores.shape != expected_shape:
        actual = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise CallFailed(
            f"{settings.policy.label}: score_entries must return a tensor of shape (KV heads, entries) = "
            f"{expected_shape}, but returned {actual}"
        )
    return scores.to(entries.keys.device)


def select_kept_indices(settings: CacheSettings, scores: Tensor) -> Tensor:
    """Return each head's `capacity` indices in ascending order: the sinks, and the highest of the other scores."""
    sinks, (head_count, entry_count) = settings.sinks, scores.shape
    ranking = scores[:, sinks:].argsort(dim=1, stable=True) + sinks
    sink_indices = torch.arange(sinks, device=scores.device).expand(head_count, -1)
    return torch.cat([sink_indices, ranking[:, entry_count - settings.capacity :].sort().values], 1)


def sum_attention_weights(query: Tensor, keys: Tensor, scale: float) -> Tensor:
    """Return the attention that each key receives, summed over the queries and their heads. Fused kernels give none.

    `query` is (tokens, heads, size), and belongs to the last entries of `keys`, which is (KV heads, entries, size).
    """
    totals, key_count = keys.new_zeros(keys.shape[:2]), keys.shape[1] - len(query)
    for block in (query.float() * scale).split(_ATTENTION_BLOCK_QUERIES):
        key_count += len(block)
        grouped_query = block.transpose(0, 1).reshape(len(keys), -1, block.shape[-1])
        scores = (grouped_query @ keys[:, :key_count].mT).unflatten(1, (-1, len(block)))
        scores[..., -len(block) :] += scores.new_full((len(block), len(block)), -torch.inf).triu_(1)
        totals[:, :key_count] += scores.softmax(-1).sum((1, 2))
    return totals
