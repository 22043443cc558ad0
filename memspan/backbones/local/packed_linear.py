"""Runs float32 linear layers on oneDNN, with weights laid out once. MKL runs at half that speed on AMD CPUs."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from memspan.backbones.local.torch_internals import apply_onednn_linear, has_onednn, pack_onednn_weight

_MIN_PACKED_WEIGHT_COUNT = 1 << 14  # below this, the call's overhead outweighs the gain


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._packed_weight = pack_onednn_weight(layer.weight.detach())
        self.bias = None if layer.bias is None else layer.bias.detach()
        self.weight = layer.weight.detach().new_empty(0)  # some models read a layer's dtype or device from it

    def forward(self, inputs: Tensor) -> Tensor:
        return apply_onednn_linear(inputs, self._packed_weight, self.bias)

    def unpack_layer(self) -> nn.Linear:
        weight = self._packed_weight.to_dense()
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=self.bias is not None, device="meta")
        layer.load_state_dict({"weight": weight} | ({} if self.bias is None else {"bias": self.bias}), assign=True)
        return layer.requires_grad_(False)


def pack_linear_layers(model: nn.Module, is_model_correct: Callable[[], bool] = lambda: True) -> bool:
    """For inference only. Does nothing off x86 CPUs, in other precisions, or if torch lacks the operators.

    A model that uses a layer's weight directly fails `is_model_correct`, and its layers are restored.
    Return whether layers were packed, and so whether the model passed `is_model_correct`.
    """
    if not has_onednn():
        return False
    layer_paths = [
        (parent, name)
        for parent in model.modules()
        for name, layer in parent.named_children()
        if type(layer) is nn.Linear
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() >= _MIN_PACKED_WEIGHT_COUNT
    ]
    for parent, name in layer_paths:
        setattr(parent, name, PackedLinear(getattr(parent, name)))
    with suppress(Exception):  # each model raises its own exception on an empty weight
        if layer_paths and is_model_correct():
            return True
    for parent, name in layer_paths:
        setattr(parent, name, getattr(parent, name).unpack_layer())
    return False
