"""Dense retrieval over nested LongMemEval histories, against re-embedding each history."""

import os
import tempfile
from collections.abc import Iterator

import numpy as np
from sentence_transformers import SentenceTransformer

from memspan import Scope, Session, render
from memspan.memory_strategies.retrieval.index import get_user_turns
from memspan.specs import Builder
from perf.timing import BenchmarkRunner, Row, TimedResult, format_agreement, format_comparison_row, time_call
from tests.samples import make_longmemeval_records, write_json

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LENGTHS, QUESTION_COUNT, TOP_K = (4096, 8192, 16384, 32768, 65536), 3, 5


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    task = f"longmemeval:{write_json(bench.directory / 'data.json', make_longmemeval_records(filler=400))}"
    episodes = Builder().build_and_prepare("task", task).select(Scope(LENGTHS, limit=QUESTION_COUNT)).episodes
    histories = [[event for event in episode.events() if isinstance(event, Session)] for episode in episodes]
    model = SentenceTransformer(MODEL, device=bench.device)

    def run_memspan(is_cold_cache: bool) -> TimedResult:
        if is_cold_cache:  # loading the embedder is included
            os.environ["MEMSPAN_CACHE"] = tempfile.mkdtemp(dir=bench.directory)
        strategy = f"rag,k={TOP_K},retriever=[dense:{MODEL},device={bench.device}]"
        return bench.time_sweep(task=task, strategy=strategy, model="none", lengths=LENGTHS, limit=QUESTION_COUNT)

    def retrieve_without_cache(question: str, sessions: list[Session]) -> list[Session]:
        texts = [[turn.text for turn in get_user_turns(session.turns)] for session in sessions]
        scores = model.encode([text for session_texts in texts for text in session_texts]) @ model.encode(question)
        session_scores = np.maximum.reduceat(scores, np.cumsum([0, *map(len, texts)])[:-1])
        return [sessions[index] for index in np.argsort(session_scores)[-TOP_K:]]

    def run_baseline() -> dict[str, list[Session]]:
        return {
            episode.id: retrieve_without_cache(episode.entry.question, sessions)
            for episode, sessions in zip(episodes, histories, strict=True)
        }

    results = bench.run_interleaved(
        {"cold": lambda: run_memspan(True), "warm": lambda: run_memspan(False), "peer": lambda: time_call(run_baseline)}
    )
    baseline_seconds, expected_sessions = results.pop("peer")
    for cache_state, (seconds, result_rows) in results.items():
        matches = [
            all(render(session)[:200] in row["recalled"] for session in expected_sessions[row["episode"]])
            for row in result_rows
        ]
        description = f"Dense retrieval over five nested lengths, {cache_state} cache"
        yield format_comparison_row(
            description,
            "embedding each history afresh",
            baseline_seconds,
            seconds,
            format_agreement(matches, [True] * len(matches)),
        )
