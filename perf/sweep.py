"""A `full` sweep of one stream with SmolLM2, against baselines that answer the same prompts."""

from collections.abc import Iterator
from functools import partial

from perf.baselines import Baselines
from perf.timing import (
    SMOLLM2,
    BenchmarkRunner,
    Row,
    TimedResult,
    format_agreement,
    format_comparison_row,
    format_skipped_row,
)

WORKLOAD = "SmolLM2-135M sweep: 1k, 2k, 4k; 32 questions each"
SLOT_COUNTS = (1, 2, 4)


def run_memspan(bench: BenchmarkRunner, questions: int, lengths: str = "1k,2k,4k") -> TimedResult:
    settings = {"task": "needle,every=24", "strategy": "full", "streams": 1, "keep_prompts": True}
    return bench.time_sweep(model=bench.smollm2_spec, lengths=lengths, questions=questions, **settings)


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    baselines, (_, result_rows), gguf_path = Baselines(bench), run_memspan(bench, 32), bench.convert_to_gguf(SMOLLM2)
    implementations = {
        "memspan": partial(run_memspan, bench, 32),
        "lm-eval, transformers backend": partial(baselines.run_lm_eval, result_rows, sample_size=1),
        "KV reuse, one question at a time": partial(baselines.run_kv_reuse, result_rows),
    }
    if gguf_path:  # a run takes minutes, so only the best slot count is repeated
        seconds_by_slot_count = {
            slot_count: baselines.run_llama_cpp(result_rows, gguf_path, slot_count)[0] for slot_count in SLOT_COUNTS
        }
        summary = ", ".join(f"{slot_count}: {seconds:.0f} s" for slot_count, seconds in seconds_by_slot_count.items())
        name = f"llama.cpp server with its prompt cache, best slot count ({summary})"
        implementations[name] = partial(
            baselines.run_llama_cpp, result_rows, gguf_path, min(seconds_by_slot_count, key=seconds_by_slot_count.get)
        )
    results = bench.run_interleaved(implementations)
    seconds, _ = results.pop("memspan")
    for name, (peer_seconds, responses) in results.items():
        yield format_comparison_row(
            WORKLOAD, name, peer_seconds, seconds, format_agreement(responses, [row["response"] for row in result_rows])
        )
    if not gguf_path:
        yield format_skipped_row(WORKLOAD)

    _, result_rows = run_memspan(bench, 1, "4k")
    memspan_result, (peer_seconds, responses) = bench.run_interleaved(
        {"memspan": partial(run_memspan, bench, 1, "4k"), "peer": partial(baselines.run_generate, result_rows)}
    ).values()
    yield format_comparison_row(
        "One question on 4k tokens",
        "transformers' `generate`",
        peer_seconds,
        memspan_result[0],
        format_agreement(responses, [result_rows[0]["response"]]),
    )
