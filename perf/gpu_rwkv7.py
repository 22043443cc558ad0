"""RWKV-7 1.5B's shape in bfloat16, reading eight streams. A CPU runs a tiny shape, without the GPU-only peers."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from memspan.specs import Builder
from perf.rwkv_package import load_package_model
from perf.timing import BenchmarkRunner, Row, format_comparison_row, format_measurement_row, measure_mean_seconds
from tests.tiny_models import make_rwkv7_weights

STREAM_COUNT, HEAD_SIZE, VOCABULARY_SIZE = 8, 64, 65536
RANKS = 96, 96, 64, 256  # of the decay, the rate, the value mix and the gate


@torch.inference_mode()
def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    is_gpu = bench.device != "cpu"
    layer_count, width, token_count = (24, 2048, 8192) if is_gpu else (2, 128, 128)
    path = bench.directory / "random.pth"
    weights = make_rwkv7_weights(layer_count, width, HEAD_SIZE, VOCABULARY_SIZE, ranks=RANKS)
    torch.save({name: tensor.bfloat16() for name, tensor in weights.items()}, path)
    del weights
    engine = Builder().build_and_prepare("model", f"rwkv:{path},device={bench.device}").engine
    tokens = torch.randint(1, VOCABULARY_SIZE, (STREAM_COUNT, token_count))
    token_lists, workload = tokens.tolist(), f"RWKV-7, {STREAM_COUNT} streams of {token_count:,} tokens"
    seconds = measure_mean_seconds(
        lambda: engine.prefill([engine.create_cache() for _ in tokens], token_lists), repeats=3
    )
    yield format_measurement_row(f"{workload}, on {engine.kernel}", f"{tokens.numel() / seconds:,.0f} tokens/s")

    layers = [layer for layer in engine.model.blocks.modules() if isinstance(layer, torch.nn.Linear)]
    make_tensor = partial(torch.randn, device=engine.device, dtype=engine.dtype)
    inputs = {size: make_tensor(token_count, size) for size in {layer.in_features for layer in layers}}
    layer_seconds = measure_mean_seconds(lambda: [len(layer(inputs[layer.in_features])) for layer in layers])
    yield format_comparison_row(workload, "its matrix products alone", STREAM_COUNT * layer_seconds, seconds, "")
    if is_gpu and find_spec("fla"):
        peer_seconds = _measure_fla_model(tokens.to(engine.device), layer_count, width)
        yield format_comparison_row(workload, "flash-linear-attention's model", peer_seconds, seconds, "")
    peer_seconds = STREAM_COUNT * _measure_package(path, token_lists[0], bench.device)
    yield format_comparison_row(workload, "the `rwkv` package, a stream at a time", peer_seconds, seconds, "")


def _measure_fla_model(tokens: torch.Tensor, layer_count: int, width: int) -> float:
    """All streams go in one call, with no cache and no output layer."""
    from fla.models.rwkv7 import RWKV7Config, RWKV7Model

    ranks = dict(
        zip(("decay_low_rank_dim", "a_low_rank_dim", "v_low_rank_dim", "gate_low_rank_dim"), RANKS, strict=True)
    )
    config = RWKV7Config(
        hidden_size=width, num_hidden_layers=layer_count, head_dim=HEAD_SIZE, vocab_size=VOCABULARY_SIZE, **ranks
    )
    with tokens.device:
        model: Any = RWKV7Model(config).bfloat16().eval()
    return measure_mean_seconds(lambda: model(tokens, use_cache=False), repeats=3)


def _measure_package(path: Path, tokens: list[int], device: str) -> float:
    """Its CUDA kernel is compiled at import, and takes float16."""
    is_gpu = device != "cpu"
    model = load_package_model(path, "cuda fp16" if is_gpu else "cpu fp32", use_cuda_kernel=is_gpu)
    return measure_mean_seconds(lambda: model.forward(tokens, None), repeats=3)
