"""Runs the comparisons, alternating between memspan and the peer, and prints a Markdown table of medians."""

import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

from perf.timing import BenchmarkRunner

COMPARISONS = ("sweep", "rwkv7", "batching", "dense", "harness", "server")
GPU_COMPARISONS = ("gpu_llama", "gpu_rwkv7")  # the default on CUDA; on a CPU they run at tiny shapes
OPTIONAL_COMPARISONS = ("scaling", "growth", "features", "endurance", "kv_cache", *GPU_COMPARISONS)


def main() -> None:
    parser = argparse.ArgumentParser("python -m perf", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(COMPARISONS + OPTIONAL_COMPARISONS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, help="by default 3 on a CPU and 1 on a GPU")
    parser.add_argument("--llama-bin", type=Path, help="the directory of llama-server and llama-bench")
    parser.add_argument("--to-gguf", help="a command that writes an F32 GGUF file, with {source} and {target}")
    options = parser.parse_args()
    if unknown_names := {*options.names} - {*COMPARISONS, *OPTIONAL_COMPARISONS}:
        parser.error(f"no such comparison: {', '.join(unknown_names)}")

    is_gpu = options.device.startswith("cuda")
    repeats = options.repeats or (1 if is_gpu else 3)
    print(f"{platform.machine()}, {os.cpu_count()} cores, device {options.device}\n")
    print("| Work | Peer | Peer's figure | memspan | Ratio | Answers |\n|---|---|--:|--:|--:|---|")
    for name in options.names or (GPU_COMPARISONS if is_gpu else COMPARISONS):
        with tempfile.TemporaryDirectory() as temporary_directory:
            os.environ["MEMSPAN_CACHE"] = temporary_directory
            bench = BenchmarkRunner(
                Path(temporary_directory), options.device, repeats, options.llama_bin, options.to_gguf
            )
            for row in importlib.import_module(f"perf.{name}").iter_result_rows(bench):
                print(f"| {' | '.join(row)} |", flush=True)


main()
