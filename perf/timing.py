"""Timing and table formatting shared by the benchmarks."""

import itertools
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console

import memspan
from memspan.sweep.config import load_sweep
from memspan.sweep.plan import make_plan
from memspan.sweep.runner import execute_plans

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREAD_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
Row = tuple[str, str, str, str, str, str]
TimedResult = tuple[float, Any]  # seconds, and the result
_RUN_COUNTER = itertools.count()


def synchronize_gpu() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def time_call(function: Callable[[], Any]) -> TimedResult:
    synchronize_gpu()
    start_time = time.perf_counter()
    result = function()
    synchronize_gpu()
    return time.perf_counter() - start_time, result


def format_comparison_row(
    workload: str, peer: str, peer_seconds: float, memspan_seconds: float, answer_summary: str
) -> Row:
    return (
        workload,
        peer,
        f"{peer_seconds:.3g} s",
        f"{memspan_seconds:.3g} s",
        f"{peer_seconds / memspan_seconds:.3g}x",
        answer_summary,
    )


def format_measurement_row(workload: str, measurement: str) -> Row:
    return workload, "", "", measurement, "", ""


def format_agreement(peer_answers: Sequence[Any], memspan_answers: Sequence[Any]) -> str:
    answer_pairs = [
        (peer_answer, memspan_answer)
        for peer_answer, memspan_answer in zip(peer_answers, memspan_answers, strict=True)
        if peer_answer is not None
    ]
    equal_count = sum(peer_answer == memspan_answer for peer_answer, memspan_answer in answer_pairs)
    return f"{equal_count} of {len(answer_pairs)} equal"


@dataclass(frozen=True)
class BenchmarkRunner:
    directory: Path
    device: str
    repeats: int
    llama_bin: Path | None
    to_gguf: str | None

    @property
    def smollm2_spec(self) -> str:
        return f"hf:{SMOLLM2},dtype=float32,device={self.device}"

    def run_interleaved(self, implementations: Mapping[str, Callable[[], TimedResult]]) -> dict[str, TimedResult]:
        """Returns each implementation's median time and last result. Interleaving cancels speed drift."""
        rounds = [
            {name: run_implementation() for name, run_implementation in implementations.items()}
            for _ in range(self.repeats)
        ]
        return {
            name: (median(round_results[name][0] for round_results in rounds), rounds[-1][name][1])
            for name in implementations
        }

    def time_sweep(self, **settings: Any) -> TimedResult:
        """Times a sweep into a new store and returns its rows. Model loading is excluded, as it is for peers."""
        plan = make_plan(load_sweep(None, {"out": self.directory / f"run-{next(_RUN_COUNTER)}", **settings}))
        plan.arms[0].model.load()
        seconds, outcome = time_call(lambda: execute_plans([plan], Console(quiet=True)))
        assert not outcome.errors, outcome.errors[0]
        return seconds, memspan.load(outcome.directory).rows()

    def convert_to_gguf(self, source: str | Path) -> Path | None:
        if not (self.llama_bin and self.to_gguf):
            return None
        gguf_path = self.directory / "model.gguf"
        command = [argument.format(source=source, target=gguf_path) for argument in shlex.split(self.to_gguf)]
        subprocess.run(command, check=True, capture_output=True)
        return gguf_path


def format_skipped_row(workload: str) -> Row:
    return workload, "llama.cpp", "not run: give --llama-bin and --to-gguf", "", "", ""


def measure_mean_seconds(function: Callable[[], Any], warm_up_calls: int = 1, repeats: int = 10) -> float:
    def call_repeatedly(count: int) -> None:
        for _ in range(count):
            function()

    call_repeatedly(warm_up_calls)
    return time_call(lambda: call_repeatedly(repeats))[0] / repeats
