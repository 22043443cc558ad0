"""Harness overhead with a zero-latency backbone, and the start-up time of lightweight commands."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from memspan import Backbone, Checkpoint, Completion, Episode, Prompt, Scope, Selection, Session, Task
from memspan.memory_strategies.retrieval import bm25
from memspan.specs import Builder
from memspan.text.reference_tokenizer import ReferenceTokenizer
from perf.timing import BenchmarkRunner, Row, TimedResult, format_measurement_row, time_call

INSTANT_MODEL_SPEC = f"{__name__}:InstantBackbone"
STRATEGIES = ("full", "truncate,window=4k", "rag", "summarise")
TOKEN_COUNT = 4 << 20


class InstantBackbone(Backbone):
    def generate(self, prompts: Sequence[Prompt]) -> list[Completion]:
        return [Completion("1234")] * len(prompts)


class FixedWidthTokenizer(ReferenceTokenizer):
    """A constant-cost stub for the reference tokenizer: four characters per token."""

    def get_token_offsets(self, text: str) -> list[int]:
        return list(range(0, len(text), 4))

    def count(self, text: str) -> int:
        return (len(text) + 3) // 4


@cache
def _get_needle_events() -> list[Session | Checkpoint]:
    (episode,) = Builder().build_and_prepare("task", "needle").select(Scope((TOKEN_COUNT,), streams=1)).episodes
    return list(episode.events())


@dataclass(frozen=True)
class _ReplayEpisode(Episode):
    def events(self) -> Iterator[Session | Checkpoint]:
        return iter(_get_needle_events())


class PregeneratedTask(Task):
    """The `needle` task, with its events generated before timing starts."""

    def select(self, scope: Scope) -> Selection:
        _get_needle_events()
        return Selection([_ReplayEpisode("0", "0", TOKEN_COUNT)])


def _run_with_cold_index(bench: BenchmarkRunner, **settings: Any) -> TimedResult:
    bm25._compute_term_vector.cache_clear()  # otherwise a repeated run would reuse the cached term counts
    return bench.time_sweep(**settings)


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    for condition, settings in {
        "tokenising left out": {"task": f"{__name__}:PregeneratedTask", "tokenizer": f"{__name__}:FixedWidthTokenizer"},
        "making and tokenising `needle` included": {"task": "needle", "lengths": TOKEN_COUNT, "streams": 1},
    }.items():
        streaming_benchmarks = {
            strategy: partial(_run_with_cold_index, bench, model=INSTANT_MODEL_SPEC, strategy=strategy, **settings)
            for strategy in STRATEGIES
        }
        for name, (seconds, _) in bench.run_interleaved(streaming_benchmarks).items():
            yield format_measurement_row(
                f"The harness alone, `{name}`, {condition}", f"{TOKEN_COUNT / seconds:,.0f} tokens/s"
            )

    run_answer_sweep = partial(
        bench.time_sweep, task="pets", strategy="full", model=INSTANT_MODEL_SPEC, facts=256, streams=100, questions=256
    )
    seconds, result_rows = bench.run_interleaved({"": run_answer_sweep})[""]
    yield format_measurement_row(
        "The harness alone, answering, judging and storing", f"{len(result_rows) / seconds:,.0f} answers/s"
    )

    bench.time_sweep(task="needle", strategy="full", model=INSTANT_MODEL_SPEC, out=bench.directory / "small")
    for command in ("--help", "list", "export small"):
        run_command = partial(
            subprocess.run,
            [sys.executable, "-m", "memspan", *command.split()],
            cwd=bench.directory,
            check=True,
            capture_output=True,
        )
        yield format_measurement_row(
            f"`memspan {command.split()[0]}`",
            f"{bench.run_interleaved({'': partial(time_call, run_command)})[''][0]:.2f} s",
        )
