"""What memspan's own models share: a differentiable pass over rows that are padded on the right."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from memspan.backbones.local.load_check import LoadCheck


class PaddedModel(nn.Module, ABC):
    emb: nn.Embedding
    head: nn.Module

    @abstractmethod
    def encode_questions(self, histories: Tensor, history_lengths: Tensor, questions: Tensor) -> Tensor:
        """Return the questions' final hidden states. Each history has equally many, in adjacent rows."""

    def compute_reference_logits(self, tokens: list[int]) -> Tensor:
        """Return the logits after two or more tokens, computed as in training and with no engine."""
        row = torch.tensor([tokens], device=self.emb.weight.device)
        return self.head(self.encode_questions(row[:, :1], row.new_ones(1), row[:, 1:])[0, -1])

    def make_load_check(self) -> LoadCheck:
        weight = self.emb.weight
        return LoadCheck(self.compute_reference_logits, len(weight), weight.device, weight.dtype)


def prepend_previous_inputs(previous_inputs: Tensor, inputs: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the two joined along time, and the next `previous_inputs`: each row's last steps before its padding."""
    joined_inputs, step_count = torch.cat([previous_inputs, inputs], 1), previous_inputs.shape[1]
    if lengths is None:
        return joined_inputs, joined_inputs[:, -step_count:].clone()  # a view would keep the whole chunk allocated
    indices = lengths[:, None] + torch.arange(step_count, device=lengths.device)
    return joined_inputs, joined_inputs.gather(1, indices[:, :, None].expand(-1, -1, inputs.shape[2]))
