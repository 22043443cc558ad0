"""Where the tokens of one forward pass lie within the rows of a batch."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

_BIAS_ALIGNMENT = 16  # the memory-efficient kernel requires it of a mask's strides


@dataclass
class RowLayout:
    """Row `r` has `query_counts[r]` new tokens, which are packed in row order and stored from `start_slots[r]` on.

    With one token in each row, no property copies from the host, so a decoding step can be captured in a CUDA graph.
    """

    query_counts: list[int]
    start_slots: Tensor
    max_key_count: int  # an upper bound on any row's keys, the new ones included
    capacity: int  # the slots in each row of the buffer
    _bias: Tensor | None = field(default=None, init=False)

    @cached_property
    def max_query_count(self) -> int:
        return max(self.query_counts)

    @cached_property
    def token_rows(self) -> Tensor:
        if self.max_query_count == 1:
            return torch.arange(len(self.query_counts), device=self.start_slots.device)
        return self._make_tensor([row for row, count in enumerate(self.query_counts) for _ in range(count)])

    @cached_property
    def token_offsets(self) -> Tensor:
        """The index of each token among the new tokens of its row."""
        if self.max_query_count == 1:
            return torch.zeros_like(self.start_slots)
        return self._make_tensor([offset for count in self.query_counts for offset in range(count)])

    @cached_property
    def token_slots(self) -> Tensor:
        return self.start_slots[self.token_rows] + self.token_offsets

    @cached_property
    def varlen_indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """In int32: the cumulative offsets of the rows' queries and of their keys, and each row's key count."""
        row_numbers = torch.arange(len(self.query_counts) + 1, device=self.start_slots.device, dtype=torch.int32)
        query_offsets = row_numbers
        if self.max_query_count > 1:
            query_offsets = self._make_tensor([0, *accumulate(self.query_counts)]).int()
        return query_offsets, row_numbers * self.capacity, self.start_slots.int() + query_offsets.diff()

    def get_bias(self, group_size: int, dtype: torch.dtype) -> Tensor:
        """Return the causal mask over the rows' own keys, of shape (rows, 1, queries * group_size, keys)."""
        query_count = self.max_query_count * group_size
        if self._bias is None or self._bias.shape[2] != query_count:
            device, aligned_count = self.start_slots.device, -(-self.max_key_count // _BIAS_ALIGNMENT) * _BIAS_ALIGNMENT
            query_slots = self.start_slots[:, None] + torch.arange(query_count, device=device) // group_size
            is_hidden = torch.arange(aligned_count, device=device) > query_slots[:, None, :, None]
            bias = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
            self._bias = bias[..., : self.max_key_count]
        return self._bias

    def move_to(self, device: torch.device) -> "RowLayout":
        if device == self.start_slots.device:
            return self
        return RowLayout(self.query_counts, self.start_slots.to(device), self.max_key_count, self.capacity)

    def _make_tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self.start_slots.device)
