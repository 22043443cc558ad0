"""Decoding-bound strategies, with concurrent and with sequential episodes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from perf.timing import BenchmarkRunner, Row, format_agreement, format_comparison_row
from tests.samples import write_json
from tests.tiny_models import generate_small_talk

STRATEGIES = ("summarise,budget=64,recent=128", "rag,reading=con-separate,k=1,note_tokens=64")


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    for strategy in STRATEGIES:
        run_sweep = partial(
            bench.time_sweep,
            task="needle",
            strategy=strategy,
            model=bench.smollm2_spec,
            lengths=256,
            streams=16,
            questions=1,
        )
        (memspan_seconds, concurrent_rows), (peer_seconds, sequential_rows) = bench.run_interleaved(
            {"memspan": run_sweep, "peer": partial(run_sweep, workers=1)}
        ).values()
        outputs = [
            [(row["recalled"], row["notes"], row["response"]) for row in result_rows]
            for result_rows in (sequential_rows, concurrent_rows)
        ]
        yield format_comparison_row(
            f"`{strategy}`, 16 episodes",
            "one episode at a time",
            peer_seconds,
            memspan_seconds,
            format_agreement(*outputs),
        )

    # Short histories fit the window, so both strategies send the same prompts.
    settings = {
        "task": f"history:{_write_short_histories(bench.directory)},answer_tokens=64",
        "model": bench.smollm2_spec,
    }
    (full_seconds, full_rows), (truncate_seconds, truncate_rows) = bench.run_interleaved(
        {strategy: partial(bench.time_sweep, strategy=strategy, **settings) for strategy in ("full", "truncate")}
    ).values()
    answers = format_agreement(*([row["raw_reply"] for row in rows] for rows in (full_rows, truncate_rows)))
    yield format_comparison_row(
        "16 short histories, 64-token replies: `truncate`", "`full`", full_seconds, truncate_seconds, answers
    )


def _write_short_histories(directory: Path) -> Path:
    records = []
    for index in range(16):
        sentences = generate_small_talk(6, seed=str(index))
        records.append({"history": index, "role": "user", "content": " ".join(sentences)})
        records.append({"history": index, "question": "Describe all that I said, in detail.", "answer": sentences[0]})
    return write_json(directory / "short_histories.json", records)
