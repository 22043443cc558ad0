"""Llama-3.1-8B's shape in bfloat16, against plain transformers and the device's limits. A CPU runs a tiny shape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from memspan import Prompt
from memspan.backbones.local.engine import Continuation
from memspan.backbones.local.load_check import compute_decoded_logits
from memspan.specs import Builder
from perf.random_llama import SWEEP_REPLY_TOKENS, format_token_ids
from perf.timing import (
    BenchmarkRunner,
    Row,
    format_agreement,
    format_comparison_row,
    format_measurement_row,
    measure_mean_seconds,
    time_call,
)
from perf.transformers_baselines import TransformersBaselines
from tests.tiny_models import generate_small_talk

QUESTION_COUNT, PROMPT_COUNT = 32, 16
_FLOAT32_ATTENTION = "repeated_heads"


@dataclass(frozen=True)
class _Workload:
    shape: str
    lengths: tuple[int, ...]
    reply_tokens: int


_GPU_WORKLOAD, _CPU_WORKLOAD = _Workload("8b", (8 << 10, 32 << 10, 128 << 10), 128), _Workload("tiny", (256, 1024), 6)


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    is_gpu = bench.device != "cpu"
    workload = _GPU_WORKLOAD if is_gpu else _CPU_WORKLOAD
    spec = f"perf.random_llama:RandomLlama,target={workload.shape},device={bench.device}"
    settings = {"task": "needle", "strategy": "full", "model": spec, "streams": 1, "questions": QUESTION_COUNT}
    sweep_name = f"Sweep: {', '.join(f'{length:,}' for length in workload.lengths)}; {QUESTION_COUNT} questions each"
    sweep_seconds, rows = bench.time_sweep(**settings, lengths=workload.lengths, keep_prompts=True)
    yield format_measurement_row(
        "Device, dtype and kernel", ", ".join(rows[0][name] for name in ("device", "dtype", "kernel"))
    )
    peak_bytes = torch.cuda.max_memory_allocated() if is_gpu else 0

    backbone = Builder().build_and_prepare("model", spec)
    weight_bytes = sum(parameter.nbytes for parameter in backbone.load_model().parameters())
    if is_gpu:
        required_bytes = weight_bytes + max(row["state_bytes"] for row in rows)
        yield format_measurement_row("Its peak memory, over weights and cache", f"{peak_bytes / required_bytes:.3f}x")
    yield from _compare_with_limits(backbone, workload.lengths[-1], weight_bytes)
    token_lists, prompts = _make_long_prompts(backbone, workload)
    batch_seconds, completions = time_call(partial(backbone.generate, prompts))
    suffixes = [tokens + token_lists[2] + tokens[:100] for tokens in token_lists[:2]]  # over two whole chunks
    logits = compute_decoded_logits(backbone.engine, [backbone.engine.create_cache()] * 2, suffixes, step_count=6)
    backbone.unload()

    model = backbone.load_model()
    yield _compare_logits(model, suffixes, logits)
    baselines = TransformersBaselines(
        model, backbone.codec.encode, format_token_ids, lambda _: False, SWEEP_REPLY_TOKENS
    )
    baselines.generate_batch([token_lists[0][:64]], 2)  # the first call initialises libraries
    replies = [row["raw_reply"] for row in rows]
    for name, run_baseline in {
        "`generate`, re-reading": partial(baselines.run_generate, rows, sample_size=1),
        "KV reuse, one question at a time": partial(baselines.run_kv_reuse, rows, 3, chunk=workload.lengths[0]),
    }.items():
        peer_seconds, peer_replies = run_baseline()
        yield format_comparison_row(
            sweep_name, name, peer_seconds, sweep_seconds, format_agreement(peer_replies, replies)
        )
    peer_seconds, peer_replies = time_call(partial(baselines.generate_batch, token_lists, workload.reply_tokens))
    yield format_comparison_row(
        f"{PROMPT_COUNT} different prompts of {workload.lengths[0]:,} tokens, {workload.reply_tokens}-token replies",
        "batched `generate`",
        peer_seconds,
        batch_seconds,
        format_agreement(peer_replies, [completion.raw_reply for completion in completions]),
    )


def _make_long_prompts(backbone: Any, workload: _Workload) -> tuple[list[list[int]], list[Prompt]]:
    """The prompts have equal token counts, so that the peer needs no padding mask."""
    tokenizer, length = Builder().build("tokenizer", "world"), workload.lengths[0]
    texts = (" ".join(generate_small_talk(length // 4, seed=str(seed))) for seed in range(PROMPT_COUNT))
    prompts = [Prompt(tokenizer.head(text, length - 1), max_tokens=workload.reply_tokens) for text in texts]
    return [backbone.codec.encode_prompt(prompt) for prompt in prompts], prompts


@torch.inference_mode()
def _compare_logits(model: Any, token_lists: list[list[int]], logits: torch.Tensor) -> Row:
    """Random weights give nearly tied logits, so replies diverge on rounding alone. Float32 shows how much."""

    def compute_logits() -> torch.Tensor:
        rows = torch.tensor(token_lists, device=model.device)
        return torch.cat([model(row[None], use_cache=False, logits_to_keep=1).logits[:, 0].float() for row in rows])

    AttentionInterface.register(_FLOAT32_ATTENTION, _attend_with_repeated_heads)
    dtype, library_logits = model.dtype, compute_logits()
    _cast_parameters(model, torch.float32)
    model.set_attn_implementation(_FLOAT32_ATTENTION)
    exact_logits = compute_logits()
    model.set_attn_implementation("sdpa")
    _cast_parameters(model, dtype)
    errors = [float((actual - exact_logits).std() / exact_logits.std()) for actual in (library_logits, logits)]
    return (
        "Logit error against float32, as a share of their spread",
        "transformers",
        *(f"{error:.2g}" for error in errors),
        "",
        "",
    )


def _attend_with_repeated_heads(module: Any, query: Any, keys: Any, values: Any, *_: Any, **__: Any) -> Any:
    """With grouped heads in float32, torch would build the whole score matrix."""
    keys, values = (tensor.repeat_interleave(module.num_key_value_groups, 1) for tensor in (keys, values))
    return scaled_dot_product_attention(query, keys, values, is_causal=True).transpose(1, 2), None


def _cast_parameters(model: Any, dtype: torch.dtype) -> None:
    """`model.to` would also round the RoPE frequencies."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


@torch.inference_mode()
def _compare_with_limits(backbone: Any, token_count: int, weight_bytes: int) -> Iterator[Row]:
    """The limits use the rates that this device reaches on one large product, attention call and reduction."""
    engine, config = backbone.engine, backbone.config
    make_tensor: Callable[..., torch.Tensor] = partial(torch.randn, device=engine.device, dtype=engine.dtype)
    size, head_size = min(token_count, 8192), config.hidden_size // config.num_attention_heads
    left, right = make_tensor(size, size), make_tensor(size, size)
    product_rate = 2 * size**3 / measure_mean_seconds(lambda: left @ right)
    query, keys = (
        make_tensor(1, heads, token_count, head_size)
        for heads in (config.num_attention_heads, config.num_key_value_heads)
    )
    attention_seconds = measure_mean_seconds(
        lambda: scaled_dot_product_attention(query, keys, keys, is_causal=True, enable_gqa=True), repeats=2
    )
    read_rate = query.nbytes / measure_mean_seconds(query.sum)
    embedding_count = config.vocab_size * config.hidden_size
    layer_weight_count = weight_bytes // engine.dtype.itemsize - 2 * embedding_count
    prefill_limit = 2 * layer_weight_count * token_count / product_rate + config.num_hidden_layers * attention_seconds

    cache, tokens = engine.create_cache(), torch.randint(config.vocab_size, (token_count,)).tolist()
    prefill_seconds, _ = time_call(lambda: engine.prefill([cache], [tokens]))
    limit_name = f"products at {product_rate / 1e12:.3g} TFLOP/s, and torch's fastest attention"
    yield format_comparison_row(f"Prefill of {token_count:,} tokens", limit_name, prefill_limit, prefill_seconds, "")

    batch = engine.start_batch([Continuation(cache, tokens[row : row + 16], 64) for row in range(QUESTION_COUNT)])
    step_tokens = batch.logits.argmax(-1)
    step_seconds = measure_mean_seconds(lambda: batch.advance(step_tokens), warm_up_calls=6, repeats=20)
    step_limit = (weight_bytes - embedding_count * engine.dtype.itemsize + cache.nbytes) / read_rate
    limit_name = f"reading weights and cache once, at {read_rate / 1e12:.3g} TB/s"
    yield format_comparison_row(
        f"A decoding step for {QUESTION_COUNT} questions there", limit_name, step_limit, step_seconds, ""
    )
