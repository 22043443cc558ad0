"""Each attention kernel against attention computed in float64, on every device that is present."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from memspan.backbones.local.attention.kernels import merge_results, select_kernel
from memspan.backbones.local.attention.row_layout import RowLayout
from memspan.backbones.local.torch_internals import has_onednn
from memspan.backbones.transformers.backbone import Transformers
from memspan.errors import InputError
from tests.backbones.helpers import (
    HISTORY,
    QUESTIONS,
    make_backbone,
    open_context,
    requires_cuda,
    summarise_completions,
)

HEAD_SIZE, SCALE = 64, 0.2
KERNELS = [
    ("math", "cpu", torch.float32),
    ("cpu-flash", "cpu", torch.float32),
    pytest.param(("onednn", "cpu", torch.float32), marks=pytest.mark.skipif(not has_onednn(), reason="no oneDNN")),
    *(
        pytest.param((name, "cuda", dtype), marks=requires_cuda)
        for name, dtype in [
            ("efficient", torch.float32),
            ("efficient", torch.float16),
            ("flash", torch.bfloat16),
            ("cudnn", torch.bfloat16),
        ]
    ),
]


@pytest.fixture(params=KERNELS, ids=str)
def kernel_case(request):
    name, device, dtype = request.param
    generator = torch.Generator().manual_seed(0)
    return SimpleNamespace(
        kernel=select_kernel(name, torch.device(device), dtype, HEAD_SIZE, HEAD_SIZE),
        make_tensor=lambda *shape: torch.randn(*shape, HEAD_SIZE, generator=generator).to(device, dtype),
        tolerance=1e-5 if dtype == torch.float32 else 0.03,
        is_gpu=device == "cuda",
    )


def compute_reference_attention(query, keys, values, scale=SCALE):
    """Causal attention, aligned to the last key, on (time, heads, size). Returns the output and the log-sum-exp."""
    keys, values = (tensor.double().repeat_interleave(query.shape[1] // keys.shape[1], 1) for tensor in (keys, values))
    scores = torch.einsum("qhd,khd->qhk", query.double(), keys) * scale
    is_future = torch.ones(len(query), len(keys), dtype=torch.bool).triu(len(keys) - len(query) + 1)
    scores = scores.masked_fill(is_future[:, None].to(scores.device), -torch.inf)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)


def assert_results_close(actual, expected, tolerance):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        torch.testing.assert_close(actual_tensor.double(), expected_tensor, atol=tolerance, rtol=0)


@pytest.mark.parametrize("key_heads", [2, 4])
@pytest.mark.parametrize(("query_count", "prefix_length"), [(1, 1), (1, 700), (37, 5), (130, 1100), (2048, 6200)])
def test_merged_attention_equals_attention_over_all_keys(kernel_case, key_heads, query_count, prefix_length):
    if query_count > 1000 and not kernel_case.is_gpu:
        query_count, prefix_length = 520, 3
    kernel, query = kernel_case.kernel, kernel_case.make_tensor(query_count, 4)
    keys, values = (kernel_case.make_tensor(prefix_length + query_count, key_heads) for _ in range(2))
    result = merge_results(
        kernel.attend_causally(query, keys[prefix_length:], values[prefix_length:], SCALE),
        kernel.attend_to_prefix(query, keys[:prefix_length], values[:prefix_length], SCALE),
    )
    assert_results_close(result, compute_reference_attention(query, keys, values), kernel_case.tolerance)


@pytest.mark.parametrize("key_heads", [2, 4])
@pytest.mark.parametrize("query_counts", [[1, 1, 1], [5, 1, 17]], ids=["decoding", "prefill"])
@pytest.mark.parametrize("start_slots", [[0, 0, 0], [3, 900, 41]], ids=str)
def test_rows_attend_only_to_their_own_keys(kernel_case, key_heads, query_counts, start_slots):
    query, capacity = kernel_case.make_tensor(sum(query_counts), 4), 1001
    keys, values = (kernel_case.make_tensor(3, capacity, key_heads) for _ in range(2))
    key_counts = [start + count for start, count in zip(start_slots, query_counts, strict=True)]
    layout = RowLayout(query_counts, torch.tensor(start_slots, device=query.device), max(key_counts), capacity)
    row_results = [
        compute_reference_attention(row_query, keys[row, : key_counts[row]], values[row, : key_counts[row]])
        for row, row_query in enumerate(query.split(query_counts))
    ]
    result = kernel_case.kernel.attend_in_rows(query, keys, values, SCALE, layout)
    assert_results_close(result, map(torch.cat, zip(*row_results, strict=True)), kernel_case.tolerance)


def run_flash_attn_stub(q, k, v, softmax_scale=None, causal=False, log_base=1.0, **flags):
    """Follows flash-attn: (batch, time, heads, size) in and out, and a log-sum-exp of (batch, heads, time)."""
    assert list(flags.values()) == [True]
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * softmax_scale
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), scores.logsumexp(-1) * log_base


@pytest.mark.parametrize("module_name", ["flash_attn", "flash_attn.cute"])
def test_flash_attn_is_used_when_requested(module_name, tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace())
    monkeypatch.setitem(sys.modules, module_name, SimpleNamespace(flash_attn_func=run_flash_attn_stub))
    completions, expected_completions = (
        open_context(make_backbone(Transformers, tiny_llama, kernel=kernel), HISTORY[:5]).generate(QUESTIONS)
        for kernel in ("flash-attn", "auto")
    )
    assert summarise_completions(completions) == summarise_completions(expected_completions)
    assert {completion.kernel for completion in completions} == {"flash-attn"}


@pytest.mark.parametrize(
    ("package", "message"),
    [
        (None, "needs the flash-attn package"),
        (SimpleNamespace(flash_attn_func=partial(run_flash_attn_stub, log_base=1.44)), "streamed logits differ"),
        (SimpleNamespace(flash_attn_func=lambda *_, **__: 1 / 0), "kernel=flash-attn: division by zero"),
    ],
    ids=["missing", "wrong", "raising"],
)
def test_a_failing_kernel_is_reported_and_never_replaced(package, message, tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    with pytest.raises(InputError, match=message):
        make_backbone(Transformers, tiny_llama, kernel="flash-attn").load()
