"""The stored form of one layer's entries."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from memspan.backbones.base import CacheSettings
from memspan.backbones.local.attention.kv_cache import CacheLayout, LayerShape
from memspan.backbones.local.attention.rotation import KeyRotation
from memspan.backbones.local.bounded.quantisation import dequantise_vectors, quantise_vectors

type StoredEntries = dict[str, Tensor]  # each of shape (KV heads, entries, ...), oldest entry first

_HALF_BITS = 16
# Identifies each entry's token, to report evicted evidence. The model never reads it, so it counts as no bytes.
TAGS = "tags"


@dataclass(frozen=True)
class EntryFormat:
    """An entry's position is its index, so positions stay below the window however long the history is.

    A key is stored once, as it arrived and with the position that it had then. Each read rotates it from there to its
    current index, so no error accumulates.
    """

    settings: CacheSettings
    layout: CacheLayout
    shape: LayerShape
    rotation: KeyRotation | None = None

    @property
    def is_lossless(self) -> bool:
        return self.settings.bits in (None, torch.finfo(self.layout.dtype).bits)

    @property
    def _packed_bits(self) -> int | None:
        return None if self.settings.bits == _HALF_BITS else self.settings.bits

    def encode_entries(self, keys: Tensor, values: Tensor, first_position: int) -> StoredEntries:
        """`keys` and `values` are (tokens, KV heads, size)."""
        entries, (token_count, head_count) = {}, keys.shape[:2]
        for name, vectors in (("keys", keys.transpose(0, 1)), ("values", values.transpose(0, 1))):
            if self._packed_bits:
                entries[name], entries[f"{name}_scales"] = quantise_vectors(vectors, self._packed_bits)
            else:
                entries[name] = vectors if self.is_lossless else vectors.half()
        if self.layout.is_rotary:
            positions = torch.arange(token_count, dtype=torch.int32, device=keys.device) + first_position
            entries["positions"] = positions.expand(head_count, -1)
        if self.settings.policy.needs_attention:
            entries["attention"] = keys.new_zeros(head_count, token_count, dtype=torch.float32)
        return entries

    def decode_entries(self, entries: StoredEntries, evicted_count: int) -> tuple[Tensor, Tensor]:
        """Return the keys, rotated to their indices, and the values. They may share storage with `entries`."""
        keys, values = (
            dequantise_vectors(entries[name], entries[f"{name}_scales"], self._packed_bits, size)
            if self._packed_bits
            else entries[name]
            for name, size in (("keys", self.shape.key_size), ("values", self.shape.value_size))
        )
        if self.rotation and evicted_count:
            distances = entries["positions"] - torch.arange(keys.shape[1], device=keys.device)
            keys = self.rotation.move_keys_back(
                keys.float(), distances, min(evicted_count, self.settings.peak_entry_count)
            )
        return keys, values


def predict_entry_bytes(settings: CacheSettings, layout: CacheLayout) -> int:
    """Return the size of one entry in every head of every layer."""
    byte_count = 0
    for shape, layer_count in Counter(layout.layer_shapes).items():
        sizes = shape.key_size, shape.value_size
        keys, values = (torch.zeros(1, shape.head_count, size, dtype=layout.dtype) for size in sizes)
        byte_count += layer_count * count_bytes(EntryFormat(settings, layout, shape).encode_entries(keys, values, 0))
    return byte_count


def count_bytes(entries: StoredEntries) -> int:
    return sum(tensor.nbytes for name, tensor in entries.items() if name != TAGS)


def concatenate_entries(old_entries: StoredEntries, new_entries: StoredEntries) -> StoredEntries:
    """The result shares no storage with the arguments. `old_entries` may be empty."""
    return {
        name: torch.cat([old_entries[name], tensor] if old_entries else [tensor], 1).contiguous()
        for name, tensor in new_entries.items()
    }


def select_entries(entries: StoredEntries, indices: Tensor) -> StoredEntries:
    """Copy the entries at `indices`, of shape (KV heads, kept entries), so that the others are freed."""
    head_count, entry_count = entries["keys"].shape[:2]
    flat_indices = (indices + entry_count * torch.arange(head_count, device=indices.device)[:, None]).flatten()
    return {
        name: tensor.flatten(0, 1).index_select(0, flat_indices).unflatten(0, indices.shape)
        for name, tensor in entries.items()
    }
