"""Attention kernels that return the log-sum-exp, so that results over disjoint keys can be merged exactly.

This is the decomposition of Hydragen (arXiv:2402.05099). A device changes only which kernel is called.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from typing import ClassVar

import torch
from torch import Tensor

from memspan.backbones.local import torch_internals
from memspan.backbones.local.attention.row_layout import RowLayout
from memspan.backbones.local.hardware import supports_gpu_kernels
from memspan.backbones.local.torch_internals import AttentionResult
from memspan.errors import InputError, summarise_exception

_MAX_FLASH_HEAD_SIZE, _MAX_CUDNN_HEAD_SIZE = 256, 128
_MIN_CUDNN_TOKENS = 2048
_MIN_ONEDNN_QUERIES, _ONEDNN_BLOCK_SCORES = 96, 1 << 20
_MAX_CPU_CAUSAL_TOKENS = 256
_MAX_MATH_SCORES = 1 << 26


def merge_results(first: AttentionResult, second: AttentionResult) -> AttentionResult:
    """Each side has its own weight, because in 16 bits `1 - weight` would lose most of a small one."""
    log_sum_exp = torch.logaddexp(first[1], second[1])
    weights = (torch.stack([first[1], second[1]]) - log_sum_exp).exp_().to(first[0].dtype)[..., None]
    return (first[0] * weights[0]).addcmul_(second[0], weights[1]), log_sum_exp


class AttentionKernel(ABC):
    """Queries are (tokens, heads, size), and so are outputs; keys and values may have fewer heads."""

    name: ClassVar[str]

    @abstractmethod
    def attend_dense(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool, bias: Tensor | None = None
    ) -> AttentionResult:
        """All arguments are (batch, heads, time, size), with equal head counts."""

    def verify_results(  # noqa: B027
        self, device: torch.device, dtype: torch.dtype, query_heads: int, key_heads: int, head_size: int
    ) -> None:
        """Raise if the kernel is wrong on a path that the load check's history is too short to reach."""

    def attend_causally(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> AttentionResult:
        """Attend within one run of tokens. The query heads that share a key head become the batch."""
        grouped_query = query.unflatten(1, (keys.shape[1], -1)).permute(2, 1, 0, 3)
        keys, values = (tensor.transpose(0, 1).expand(len(grouped_query), -1, -1, -1) for tensor in (keys, values))
        output, log_sum_exp = self.attend_dense(grouped_query, keys, values, scale, True)
        return output.permute(2, 1, 0, 3).flatten(1, 2), log_sum_exp.permute(2, 1, 0).flatten(1)

    def attend_to_prefix(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> AttentionResult:
        """Attend, with no mask, to keys that precede every query."""
        output, log_sum_exp = self._attend_folded(query[None], keys[None], values[None], scale, None)
        return output[0], log_sum_exp[0]

    def attend_in_rows(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, layout: RowLayout
    ) -> AttentionResult:
        """Attend causally to each row's own keys, of shape (rows, capacity, heads, size)."""
        keys, values = keys[:, : layout.max_key_count], values[:, : layout.max_key_count]
        bias = layout.get_bias(query.shape[1] // keys.shape[2], query.dtype)
        if layout.max_query_count == 1:
            output, log_sum_exp = self._attend_folded(query[:, None], keys, values, scale, bias)
            return output[:, 0], log_sum_exp[:, 0]
        token_indices = layout.token_rows, layout.token_offsets
        padded_query = query.new_zeros(len(keys), layout.max_query_count, *query.shape[1:])
        output, log_sum_exp = self._attend_folded(
            padded_query.index_put_(token_indices, query), keys, values, scale, bias
        )
        return output[token_indices], log_sum_exp[token_indices]

    def _attend_folded(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, bias: Tensor | None
    ) -> AttentionResult:
        """The query heads that share a key head become more queries, so each key is read once and never copied."""
        query_count = query.shape[1]
        folded_query = query.unflatten(2, (keys.shape[2], -1)).transpose(1, 2).flatten(2, 3)
        result = self.attend_dense(folded_query, keys.transpose(1, 2), values.transpose(1, 2), scale, False, bias)
        output, log_sum_exp = (
            tensor.unflatten(2, (query_count, -1)).transpose(1, 2).flatten(2, 3) for tensor in result
        )
        return output, log_sum_exp


class MathKernel(AttentionKernel):
    """Plain matrix products in float32, in blocks of queries. It runs on any device and at any head size."""

    name = "math"

    def attend_dense(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool, bias: Tensor | None = None
    ) -> AttentionResult:
        block_size, outputs, log_sums = max(_MAX_MATH_SCORES // keys.shape[:3].numel(), 1), [], []
        keys, values = keys.float(), values.float()
        for start in range(0, query.shape[2], block_size):
            scores = query[:, :, start : start + block_size].float() * scale @ keys.mT
            if causal:
                scores += scores.new_full(scores.shape[2:], -torch.inf).triu_(start + 1)
            if bias is not None:
                scores += bias[:, :, start : start + block_size]
            outputs.append(scores.softmax(-1) @ values)
            log_sums.append(scores.logsumexp(-1))
        return torch.cat(outputs, 2).to(query.dtype), torch.cat(log_sums, 2)


class CpuKernel(AttentionKernel):
    name = "cpu-flash"

    def attend_causally(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> AttentionResult:
        """Torch's kernel computes the masked scores within each block of 512 keys too, so a run is split in halves."""
        if len(query) <= _MAX_CPU_CAUSAL_TOKENS:
            return super().attend_causally(query, keys, values, scale)
        half = len(query) // 2
        first_result = self.attend_causally(query[:half], keys[:half], values[:half], scale)
        second_result = merge_results(
            self.attend_causally(query[half:], keys[half:], values[half:], scale),
            self.attend_to_prefix(query[half:], keys[:half], values[:half], scale),
        )
        outputs, log_sums = zip(first_result, second_result, strict=True)
        return torch.cat(outputs), torch.cat(log_sums)

    def attend_dense(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool, bias: Tensor | None = None
    ) -> AttentionResult:
        return torch_internals.run_cpu_attention(query, keys, values, scale, causal, bias)


class OneDnnKernel(CpuKernel):
    """Reads the history with oneDNN's products, in blocks that stay in the CPU's cache. Torch's own kernel uses MKL,
    which leaves AVX-512 unused on AMD processors."""

    name = "onednn"

    def attend_dense(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool, bias: Tensor | None = None
    ) -> AttentionResult:
        if causal or bias is not None or query.shape[2] < _MIN_ONEDNN_QUERIES:
            return super().attend_dense(query, keys, values, scale, causal, bias)
        block_size, outputs, log_sums = max(_ONEDNN_BLOCK_SCORES // keys.shape[2], _MIN_ONEDNN_QUERIES), [], []
        for head_queries, head_keys, head_values in zip(query[0] * scale, keys[0], values[0], strict=True):
            head_keys, transposed_values = head_keys.contiguous(), head_values.t().contiguous()
            for block in head_queries.split(block_size):
                scores = torch_internals.apply_onednn_linear(block, head_keys)
                max_scores = scores.amax(-1)
                weights = torch.softmax(scores, -1, out=scores)
                log_sums.append(max_scores - weights.amax(-1).log_())
                outputs.append(torch_internals.apply_onednn_linear(weights, transposed_values))
        return torch.cat(outputs).view(*query.shape[:3], -1), torch.cat(log_sums).view(query.shape[:3])


class EfficientKernel(AttentionKernel):
    """Torch's memory-efficient CUDA kernel, for float32 and for GPUs below compute capability 8.0."""

    name = "efficient"

    def attend_dense(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool, bias: Tensor | None = None
    ) -> AttentionResult:
        bias = None if bias is None else bias.expand(-1, query.shape[1], -1, -1)
        return torch_internals.run_efficient_attention(query, keys, values, scale, causal, bias)


class FlashKernel(AttentionKernel):
    """Torch's FlashAttention-2. Rows need no mask, because it takes the key count of each."""

    name = "flash"

    def attend_dense(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool, bias: Tensor | None = None
    ) -> AttentionResult:
        return torch_internals.run_flash_attention(query, keys, values, scale, causal)

    def attend_in_rows(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, layout: RowLayout
    ) -> AttentionResult:
        query_offsets, key_offsets, key_counts = layout.varlen_indices
        max_lengths = layout.max_query_count, layout.max_key_count
        return torch_internals.run_varlen_flash_attention(
            query,
            keys.flatten(0, 1),
            values.flatten(0, 1),
            scale,
            (query_offsets, key_offsets),
            max_lengths,
            key_counts,
        )


class CudnnKernel(FlashKernel):
    """cuDNN, which is almost twice as fast as FlashAttention-2 from compute capability 9.0 on.

    It compiles a plan for each new shape, so it is given only lengths that are powers of two.
    """

    name = "cudnn"

    def verify_results(
        self, device: torch.device, dtype: torch.dtype, query_heads: int, key_heads: int, head_size: int
    ) -> None:
        generator = torch.Generator(device).manual_seed(0)
        query, keys, values = (
            torch.randn(_MIN_CUDNN_TOKENS, heads, head_size, generator=generator, device=device, dtype=dtype)
            for heads in (query_heads, key_heads, key_heads)
        )
        for method in ("attend_causally", "attend_to_prefix"):
            results = (getattr(kernel, method)(query, keys, values, 0.2) for kernel in (self, FlashKernel()))
            if not all(actual.allclose(expected, 0.03, 0.03) for actual, expected in zip(*results, strict=True)):
                raise InputError("kernel=cudnn gives other results than kernel=flash on this GPU; use kernel=flash")

    def attend_causally(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> AttentionResult:
        if not self._is_planned_length(len(query)):
            return super().attend_causally(query, keys, values, scale)
        return self._run_cudnn(query, keys, values, scale, causal=True)

    def attend_to_prefix(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> AttentionResult:
        if not self._is_planned_length(len(query)):
            return super().attend_to_prefix(query, keys, values, scale)
        return reduce(merge_results, self._iter_block_results(query, keys, values, scale))

    def _iter_block_results(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> Iterator[AttentionResult]:
        while len(keys) >= _MIN_CUDNN_TOKENS:
            block_size = 1 << len(keys).bit_length() - 1
            yield self._run_cudnn(query, keys[:block_size], values[:block_size], scale, causal=False)
            keys, values = keys[block_size:], values[block_size:]
        if len(keys):
            yield super().attend_to_prefix(query, keys, values, scale)

    def _run_cudnn(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool) -> AttentionResult:
        query, keys, values = (tensor.contiguous()[None].transpose(1, 2) for tensor in (query, keys, values))
        output, log_sum_exp = torch_internals.run_cudnn_attention(query, keys, values, scale, causal)
        return output[0].transpose(0, 1), log_sum_exp[0].t()

    def _is_planned_length(self, token_count: int) -> bool:
        return token_count >= _MIN_CUDNN_TOKENS and token_count.bit_count() == 1


class FlashAttnKernel(AttentionKernel):
    """The flash-attn package, version 2 or 4, for everything but the rows' own keys."""

    name = "flash-attn"

    def __init__(self, row_kernel: AttentionKernel) -> None:
        self._row_kernel = row_kernel
        try:
            package = import_module("flash_attn")
            self._is_version_4 = not hasattr(package, "flash_attn_func")
            self._function = (import_module("flash_attn.cute") if self._is_version_4 else package).flash_attn_func
        except ImportError as error:
            raise InputError(f"kernel=flash-attn needs the flash-attn package: {summarise_exception(error)}") from error

    def attend_dense(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool, bias: Tensor | None = None
    ) -> AttentionResult:
        arguments = (tensor.transpose(1, 2) for tensor in (query, keys, values))
        flag = "return_lse" if self._is_version_4 else "return_attn_probs"
        output, log_sum_exp, *_ = self._function(*arguments, softmax_scale=scale, causal=causal, **{flag: True})
        return output.transpose(1, 2), log_sum_exp

    def attend_in_rows(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, layout: RowLayout
    ) -> AttentionResult:
        return self._row_kernel.attend_in_rows(query, keys, values, scale, layout)


_KERNEL_TYPES = MathKernel, CpuKernel, OneDnnKernel, EfficientKernel, FlashKernel, CudnnKernel


def select_kernel(
    name: str, device: torch.device, dtype: torch.dtype, key_size: int, value_size: int
) -> AttentionKernel:
    """Return the kernel called `name`, or for "auto" the fastest that supports the device and the head sizes."""
    if name == FlashAttnKernel.name:
        return FlashAttnKernel(select_kernel("auto", device, dtype, key_size, value_size))
    name = _get_default_kernel_name(device, dtype, key_size, value_size) if name == "auto" else name
    return next(kernel_type() for kernel_type in _KERNEL_TYPES if kernel_type.name == name)


def _get_default_kernel_name(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int) -> str:
    if device.type == "cpu" and key_size == value_size:
        is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
        has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        prefers_onednn = is_amd and has_avx512 and dtype == torch.float32 and torch_internals.has_onednn()
        return OneDnnKernel.name if prefers_onednn else CpuKernel.name
    if device.type != "cuda" or key_size % 8 or value_size % 8:
        return MathKernel.name
    if not supports_gpu_kernels(device, dtype) or key_size != value_size or key_size > _MAX_FLASH_HEAD_SIZE:
        return EfficientKernel.name
    prefers_cudnn = torch.cuda.get_device_capability(device) >= (9, 0) and key_size <= _MAX_CUDNN_HEAD_SIZE
    return CudnnKernel.name if prefers_cudnn else FlashKernel.name
