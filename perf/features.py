"""Each feature through the API and the command line, at scales 1 and 10. The command also starts up and reports."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import memspan
from perf.feature_cases import list_sweeps
from perf.growth import format_growth_row
from perf.harness import INSTANT_MODEL_SPEC
from perf.timing import BenchmarkRunner, Row, time_call

SCALES = (1, 10)


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    sweeps = [list_sweeps(bench.directory, scale) for scale in SCALES]
    memspan.run(task="needle", model="twin:rwkv", strategy="none", out=bench.directory / "imports", progress=False)
    for case_index, name in enumerate(sweeps[0]):
        api_seconds, command_seconds = [], []
        for scale, settings in zip(SCALES, (cases[name] for cases in sweeps), strict=True):
            out = bench.directory / f"{case_index}-{scale}"
            seconds, result = time_call(partial(memspan.run, out=out / "api", progress=False, **settings))
            assert not result.errors, result.errors[0]
            api_seconds.append(seconds)
            command_seconds.append(_time_command("run", *_format_options(settings), "--out", out / "command"))
        yield format_growth_row(name, *api_seconds, "command: {:.1f} s and {:.1f} s".format(*command_seconds))
    yield from _iter_directory_rows(bench)


def _iter_directory_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    directories = [bench.directory / f"directory-{scale}" for scale in SCALES]
    for scale, directory in zip(SCALES, directories, strict=True):
        settings = {"task": "needle", "strategy": ["none", "truncate,window=256,512"], "streams": 100 * scale}
        for out in (directory, directory / "other"):
            memspan.run(model=INSTANT_MODEL_SPEC, out=out, progress=False, **settings)
    for name, command in {
        "`report`": "report DIR",
        "`report`, with nothing new": "report DIR",
        "`run DIR`, with nothing new": "run DIR",
        "`show`": "show DIR",
        "`export` of two directories": "export DIR DIR/other --strategy truncate",
        "`drop`, with its report": "drop DIR --strategy none --yes",
    }.items():
        seconds = [_time_command(*command.replace("DIR", str(directory)).split()) for directory in directories]
        yield format_growth_row(name, *seconds)


def _format_options(settings: dict[str, Any]) -> list[str]:
    return [
        f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")
        for key, values in settings.items()
        for value in (values if isinstance(values, list) else [values])
    ]


def _time_command(*arguments: object) -> float:
    command = [sys.executable, "-m", "memspan", *map(str, arguments)]
    return time_call(partial(subprocess.run, command, check=True, capture_output=True))[0]
