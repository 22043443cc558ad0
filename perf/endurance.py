"""Peak memory of `recurrent` on the RWKV twin at 1M and 10M tokens, each in a separate process."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from perf.timing import BenchmarkRunner, Row, format_measurement_row, time_call

_PEAK_MEMORY_SCRIPT = """
import resource, sys, memspan
memspan.run(task="needle", strategy="recurrent", model=sys.argv[1], lengths=sys.argv[2], streams=1, out=sys.argv[3])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    for length in ("1m", "10m"):
        command = [
            sys.executable,
            "-c",
            _PEAK_MEMORY_SCRIPT,
            f"twin:rwkv,device={bench.device}",
            length,
            bench.directory / length,
        ]
        seconds, process = time_call(partial(subprocess.run, command, check=True, capture_output=True))
        yield format_measurement_row(
            f"`recurrent` on `twin:rwkv`, {length} tokens",
            f"{seconds:.0f} s, peak {int(process.stdout) / 1024:.0f} MiB",
        )
