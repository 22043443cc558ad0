"""RWKV-7's steps on the Triton kernels of flash-linear-attention, for inference in 16 bits."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import override

import torch
from torch import Tensor, nn

from memspan.backbones.local.hardware import format_dtype, supports_gpu_kernels
from memspan.backbones.rwkv.kernels import MIN_KEY_NORM, MIN_LOG_DECAY, TorchKernel
from memspan.errors import InputError, summarise_exception

_BLOCK_SIZE = 64  # of the chunked kernel; a shorter input runs on the recurrent one


class FlaKernel(TorchKernel):
    name = "fla"
    # The chunked kernel requires a negative log-decay. This is the closest to 0 that float16 can represent.
    padding_log_decay = -(2.0**-24)

    def __init__(self) -> None:
        try:
            self._operators = import_module("fla.ops.rwkv7")
            self._addcmul = import_module("fla.ops.rwkv7.fused_addcmul").fused_addcmul_rwkv7
            self._update_keys = import_module("fla.ops.rwkv7.fused_k_update").fused_k_rwkv7
            self._correct_outputs = import_module("fla.ops.rwkv7.gate_output_correction").gate_output_correction
            self._l2_norm = import_module("fla.modules.norm.l2norm").l2_norm
            self._group_norm = import_module("fla.modules.norm.layernorm").group_norm
            self._squared_relu = import_module("fla.modules.activations").sqrelu
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"kernel=fla needs flash-linear-attention 0.6.2 or later: {summarise_exception(error)}. "
                "Install it, or use kernel=torch."
            ) from error

    @override
    def iter_token_mixes(self, inputs: Tensor, shift_delta: Tensor, weights: Sequence[Tensor]) -> Iterator[Tensor]:
        # As one sequence, because the operator falls back to six torch calls when time is 1.
        mixes = self._addcmul(_pack_rows(inputs), _pack_rows(shift_delta), *weights)
        return (mix.view_as(inputs) for mix in mixes)

    @override
    def compute_log_decay(self, logits: Tensor) -> Tensor:
        return logits.sigmoid_().mul_(MIN_LOG_DECAY)

    @override
    def normalise_keys(self, keys: Tensor) -> Tensor:
        return self._l2_norm(keys, eps=MIN_KEY_NORM**2)  # `eps` is added to the squared norm

    @override
    def scale_keys(self, keys: Tensor, rate: Tensor, rate_weight: Tensor) -> Tensor:
        return self._update_keys(_pack_rows(keys), _pack_rows(rate), rate_weight).view_as(keys)

    @override
    def run_recurrence(
        self, r: Tensor, log_w: Tensor, k: Tensor, v: Tensor, removal_key: Tensor, rate: Tensor, matrix: Tensor
    ) -> tuple[Tensor, Tensor]:
        row_count, step_count = r.shape[:2]
        options = {"scale": 1.0, "initial_state": matrix, "output_final_state": True}
        if step_count >= _BLOCK_SIZE:
            options |= {"safe_gate": True, "lower_bound": MIN_LOG_DECAY, "chunk_size": _BLOCK_SIZE}
            return self._operators.chunk_rwkv7(r, log_w, k, v, -removal_key, removal_key * rate, **options)
        # Triton compiles this kernel again for each batch size, so the rows are packed into a batch of one.
        # A single row gets no offsets, because for one token the operator would read them on the host.
        if row_count > 1:
            options["cu_seqlens"] = torch.arange(0, row_count * step_count + 1, step_count, device=r.device)
        packed_inputs = map(_pack_rows, (r, log_w, k, v, removal_key, rate))
        y, matrix = self._operators.fused_mul_recurrent_rwkv7(*packed_inputs, **options)
        return y.view_as(v), matrix

    @override
    def gate_outputs(
        self, y: Tensor, r: Tensor, k: Tensor, v: Tensor, gate: Tensor, bonus_weight: Tensor, norm: nn.GroupNorm
    ) -> Tensor:
        y = self._group_norm(y.flatten(2), norm.weight, norm.bias, eps=norm.eps, num_groups=norm.num_groups)
        return self._correct_outputs(y, r, k, bonus_weight, v, gate)

    @override
    def apply_squared_relu(self, inputs: Tensor) -> Tensor:
        # The operator uses torch.compile, which would specialise on each dimension of size 1.
        return self._squared_relu(inputs.flatten()).view_as(inputs)


def select_kernel(name: str, device: torch.device, dtype: torch.dtype) -> TorchKernel:
    """For "auto", return fla's kernel if it is installed and the device and dtype support it."""
    is_supported = supports_gpu_kernels(device, dtype)
    if name == TorchKernel.name or (name == "auto" and not (is_supported and find_spec("fla"))):
        return TorchKernel()
    if not is_supported:
        raise InputError(
            "kernel=fla needs a 16-bit dtype and a CUDA GPU of compute capability 8.0 or later, "
            f"not device={device} with dtype={format_dtype(dtype)}"
        )
    return FlaKernel()


def _pack_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1)[None]
