"""RWKV-7 at the 0.1B shape, with random weights: prefill of 2,048 tokens, and decoding from the state.

Also the RWKV twin's gain from batching streams.
"""

import copy
import json
import random
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from memspan import Prompt
from memspan.backbones.local.decoding import generate_tokens
from memspan.backbones.local.engine import Continuation
from memspan.backbones.local.packed_linear import PackedLinear
from memspan.backbones.rwkv.checkpoint import build_rwkv7
from memspan.specs import Builder
from perf.rwkv_package import load_package_model
from perf.timing import (
    THREAD_COUNT,
    BenchmarkRunner,
    Row,
    TimedResult,
    format_agreement,
    format_comparison_row,
    format_skipped_row,
    time_call,
)
from tests.tiny_models import make_rwkv7_weights

TOKEN_COUNT, QUESTION_COUNT, MAX_NEW_TOKENS = 2048, 32, 6
TWIN_STREAM_COUNT, TWIN_STREAM_LENGTH = 16, 8192
WORKLOAD = f"RWKV-7 0.1B shape, reading {TOKEN_COUNT:,} tokens"


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    yield from _iter_package_rows(bench)
    yield _compare_twin_stream_counts(bench)


def _compare_twin_stream_counts(bench: BenchmarkRunner) -> Row:
    settings = {"task": "needle", "strategy": "recurrent", "model": f"twin:rwkv,device={bench.device}"}
    run_sweep = partial(bench.time_sweep, **settings)
    run_sweep(streams=2, lengths=256)  # the first sweep in a process also imports modules and reads data
    (seconds, _), (single_stream_seconds, _) = bench.run_interleaved(
        {
            "memspan": partial(run_sweep, streams=TWIN_STREAM_COUNT, lengths=TWIN_STREAM_LENGTH),
            "peer": partial(run_sweep, streams=1, lengths=TWIN_STREAM_COUNT * TWIN_STREAM_LENGTH),
        }
    ).values()
    workload = f"`twin:rwkv`, {TWIN_STREAM_COUNT} streams of {TWIN_STREAM_LENGTH:,} tokens"
    return format_comparison_row(workload, "one stream of as many tokens", single_stream_seconds, seconds, "")


@torch.inference_mode()
def _iter_package_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    path, weights = bench.directory / "random.pth", make_rwkv7_weights(12, 768, 64, 65536, ranks=(64, 64, 32, 128))
    torch.save(weights, path)
    backbone = Builder().build_and_prepare("model", f"rwkv:{path},dtype=float32,device={bench.device},chat=false")
    engine, package_model, rng = backbone.engine, load_package_model(path, f"{bench.device} fp32"), random.Random(0)
    history = [rng.randrange(1, 65000) for _ in range(TOKEN_COUNT)]

    def prefill_with_memspan() -> tuple[torch.Tensor, Any]:
        cache = engine.create_cache()
        engine.prefill([cache], [history[:-1]])
        return engine.start_batch([Continuation(cache, history[-1:])]).logits[0].cpu(), cache

    def prefill_with_package(tokens: list[int]) -> tuple[torch.Tensor, Any]:
        state = None
        for start in range(0, len(tokens), 512):
            logits, state = package_model.forward(tokens[start : start + 512], state)
        return logits.cpu(), state

    layers = [
        module.to(bench.device)
        for module in build_rwkv7(weights, path).blocks.modules()
        if isinstance(module, torch.nn.Linear)
    ]
    implementations = {
        "memspan": lambda: time_call(prefill_with_memspan),
        "package": lambda: time_call(lambda: prefill_with_package(history)),
    }
    implementations["matrix products alone, torch's default kernel"] = _make_matmul_benchmark(layers, bench.device)
    if bench.device == "cpu" and any(isinstance(module, PackedLinear) for module in engine.model.modules()):
        implementations["matrix products alone, oneDNN as memspan uses it"] = _make_matmul_benchmark(
            layers, "cpu", PackedLinear
        )
    if gguf_path := bench.convert_to_gguf(path):
        implementations["llama.cpp, F32"] = lambda: _run_llama_bench(bench, gguf_path)
    prefill_with_memspan()
    results = bench.run_interleaved(implementations)
    (seconds, (logits, cache)), (peer_seconds, (peer_logits, _)) = results.pop("memspan"), results.pop("package")
    yield format_comparison_row(
        WORKLOAD, "the `rwkv` package", peer_seconds, seconds, f"logits within {(logits - peer_logits).abs().max():.0e}"
    )
    yield from (
        format_comparison_row(WORKLOAD, name, peer_seconds, seconds, "") for name, (peer_seconds, _) in results.items()
    )
    if not gguf_path:
        yield format_skipped_row(WORKLOAD)

    suffixes = [[rng.randrange(1, 65000) for _ in range(rng.randint(16, 24))] for _ in range(QUESTION_COUNT)]
    _, peer_state = prefill_with_package(history[:-1])

    def decode_with_package(suffix: list[int]) -> list[int]:
        forked_state, reply = copy.deepcopy(peer_state), list[int]()
        while len(reply) < MAX_NEW_TOKENS:
            logits, forked_state = package_model.forward(reply[-1:] or suffix, forked_state)
            reply.append(int(logits.argmax()))
        return reply

    prompts, caches = [Prompt("", max_tokens=MAX_NEW_TOKENS)] * QUESTION_COUNT, [cache] * QUESTION_COUNT
    (seconds, replies), (peer_seconds, peer_replies) = bench.run_interleaved(
        {
            "memspan": lambda: time_call(lambda: generate_tokens(engine, backbone.codec, caches, suffixes, prompts)),
            "peer": lambda: time_call(lambda: [decode_with_package(suffix) for suffix in suffixes]),
        }
    ).values()
    workload = f"RWKV-7, {QUESTION_COUNT} questions from one state"
    yield format_comparison_row(
        workload, "the `rwkv` package, one at a time", peer_seconds, seconds, format_agreement(peer_replies, replies)
    )


def _make_matmul_benchmark(
    layers: list[torch.nn.Linear], device: str, kernel: Callable[[Any], Any] = lambda layer: layer
) -> Callable[[], TimedResult]:
    """Return a benchmark of only the blocks' matrix products, which is a lower bound on the prefill time."""
    inputs = {layer.in_features: torch.randn(512, layer.in_features, device=device) for layer in layers}
    calls = [(kernel(layer), inputs[layer.in_features]) for layer in layers] * (TOKEN_COUNT // 512)

    def run_layers() -> float:
        for layer, layer_input in calls:
            output = layer(layer_input)
        return float(output[0, 0])  # synchronises with the GPU

    return lambda: time_call(run_layers)


def _run_llama_bench(bench: BenchmarkRunner, model: Path) -> TimedResult:
    gpu_layer_count = 0 if bench.device == "cpu" else 99
    options = f"-p {TOKEN_COUNT} -n 0 -r 1 -t {THREAD_COUNT} -ub 128,512 -ngl {gpu_layer_count} -o json".split()
    process = subprocess.run([f"{bench.llama_bin}/llama-bench", "-m", model, *options], check=True, capture_output=True)
    return min(result["avg_ns"] for result in json.loads(process.stdout)) / 1e9, None
