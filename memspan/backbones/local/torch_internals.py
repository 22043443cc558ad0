"""Every private torch operator and process-wide torch setting that memspan uses."""

import os

import torch
from torch import Tensor

type AttentionResult = tuple[Tensor, Tensor]  # the output, and the log-sum-exp of the scores

_CPU_KERNEL_CACHE_CAPACITY = "32"


def limit_cpu_kernel_caches() -> None:
    """oneDNN and torch each keep a kernel and its scratch space for the last 1,024 shapes, which over a long stream
    takes gigabytes. They read these variables at first use, and a forward pass needs only a dozen shapes."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, _CPU_KERNEL_CACHE_CAPACITY)


def has_onednn() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )


def pack_onednn_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight)


def apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


# The public attention functions do not return the log-sum-exp. These take (batch, heads, time, size).


def run_cpu_attention(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool, bias: Tensor | None
) -> AttentionResult:
    operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    return operator(query, keys, values, is_causal=causal, attn_mask=bias, scale=scale)


def run_efficient_attention(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool, bias: Tensor | None
) -> AttentionResult:
    operator = torch.ops.aten._scaled_dot_product_efficient_attention.default
    output, log_sum_exp, *_ = operator(query, keys, values, bias, True, is_causal=causal, scale=scale)
    return output, log_sum_exp[..., : query.shape[2]]  # it is padded to a multiple of 32


def run_flash_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool) -> AttentionResult:
    operator = torch.ops.aten._scaled_dot_product_flash_attention.default
    return operator(query, keys, values, is_causal=causal, scale=scale)[:2]


def run_cudnn_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool) -> AttentionResult:
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    output, log_sum_exp, *_ = operator(query, keys, values, None, True, is_causal=causal, scale=scale)
    return output, log_sum_exp.reshape(query.shape[:3])


def run_varlen_flash_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    offsets: tuple[Tensor, Tensor],
    max_lengths: tuple[int, int],
    key_counts: Tensor,
) -> AttentionResult:
    """Causal attention, aligned to each row's last key, over packed rows of shape (tokens, heads, size).

    `offsets` and `max_lengths` are those of the queries and of the keys. In torch 2.11, the public `varlen_attn`
    cannot take `key_counts`.
    """
    operator = torch.ops.aten._flash_attention_forward.default
    output, log_sum_exp, *_ = operator(
        query, keys, values, *offsets, *max_lengths, 0.0, True, False, scale=scale, seqused_k=key_counts
    )
    return output, log_sum_exp.view(query.shape[1], query.shape[0]).t()
