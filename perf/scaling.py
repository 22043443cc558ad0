"""The sweep's speed-up as a function of the question count per checkpoint."""

from collections.abc import Iterator
from functools import partial

from perf.baselines import Baselines
from perf.sweep import run_memspan
from perf.timing import BenchmarkRunner, Row, format_agreement, format_comparison_row


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    baselines = Baselines(bench)
    for question_count in (1, 8, 32, 128):
        _, result_rows = run_memspan(bench, question_count)
        results = bench.run_interleaved(
            {
                "memspan": partial(run_memspan, bench, question_count),
                "peer": partial(baselines.run_lm_eval, result_rows, sample_size=1),
            }
        )
        (seconds, _), (peer_seconds, responses) = results.values()
        workload = f"The sweep with up to {question_count} at each checkpoint ({len(result_rows)} answers)"
        yield format_comparison_row(
            workload,
            "lm-eval",
            peer_seconds,
            seconds,
            format_agreement(responses, [row["response"] for row in result_rows]),
        )
