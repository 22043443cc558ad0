"""Replaces the library's RMS norms, which launch eight kernels each, with torch's fused one."""

from typing import Any

import torch
from torch import nn


@torch.no_grad()
def fuse_norm_layers(model: Any) -> None:
    """Only on CUDA, and only for layers that compute the same function: some families scale by 1 + weight."""
    is_equivalent_by_type: dict[type, bool] = {}
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if not _is_plain_rms_norm(layer):
                continue
            fused_layer = nn.RMSNorm(layer.weight.shape, layer.variance_epsilon, device="meta")
            fused_layer.weight = layer.weight
            if type(layer) not in is_equivalent_by_type:
                inputs = torch.linspace(-1, 3, layer.weight.numel()).to(layer.weight)[None, None]
                tolerance = 4 * torch.finfo(inputs.dtype).eps
                is_equivalent_by_type[type(layer)] = fused_layer(inputs).allclose(layer(inputs).to(inputs), tolerance)
            if is_equivalent_by_type[type(layer)]:
                setattr(parent, name, fused_layer)


def _is_plain_rms_norm(layer: Any) -> bool:
    return (
        type(layer).__name__.endswith("RMSNorm")
        and hasattr(layer, "variance_epsilon")
        and [name for name, _ in layer.named_parameters()] == ["weight"]
        and layer.weight.is_cuda
    )
