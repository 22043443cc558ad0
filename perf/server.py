"""Throughput against a loopback server that takes 0.2 s for every reply."""

import time
from collections.abc import Iterator
from functools import partial

from perf.timing import BenchmarkRunner, Row, format_comparison_row
from tests.fake_server import FakeServer, make_completion

SERIAL_STREAM_COUNT, CONCURRENT_STREAM_COUNT = 4, 160  # one worker would take minutes for 160 streams


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    with FakeServer(lambda _: time.sleep(0.2) or (200, make_completion("1234"))) as server:
        run_sweep = partial(
            bench.time_sweep, task="needle", strategy="full", model=server.spec, lengths="1k", questions=4
        )
        results = bench.run_interleaved(
            {
                "32": partial(run_sweep, workers=32, streams=CONCURRENT_STREAM_COUNT),
                "1": partial(run_sweep, workers=1, streams=SERIAL_STREAM_COUNT),
            }
        )
    yield format_comparison_row(
        f"{4 * CONCURRENT_STREAM_COUNT} requests of 0.2 s, 32 workers",
        "one worker, scaled",
        results["1"][0] * CONCURRENT_STREAM_COUNT / SERIAL_STREAM_COUNT,
        results["32"][0],
        "",
    )
