"""Retrieval metrics on LongMemEval, with no reader."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from memspan.backbones.base import Completion, Prompt
from memspan.benchmark.longmemeval.corpus import Corpus, Entry
from memspan.benchmark.longmemeval.okapi import Okapi
from memspan.benchmark.longmemeval.profiles import Metrics, Official, Profile, RankedItem
from memspan.errors import CallFailed, InputError, MemspanError
from memspan.events import Question, Session
from memspan.inference.journal import Journal
from memspan.memory_strategies.retrieval.bm25 import Bm25
from memspan.memory_strategies.retrieval.document_store import Item
from memspan.memory_strategies.retrieval.oracle import OracleRetriever
from memspan.memory_strategies.retrieval.search import Search
from memspan.text.transcript import format_date


@dataclass(frozen=True)
class RetrievalResult:
    entry: Entry
    ranking: list[tuple[RankedItem, Item]]
    metrics: dict[str, Metrics]
    is_scorable: bool

    def build_log_record(self) -> dict[str, Any]:
        """Return the `retrieval_results` field of LongMemEval's log."""
        items = [
            {
                "corpus_id": ranked_item.id,
                "text": " ".join(turn.text for turn in item.key),
                "timestamp": item.session.date and format_date(item.session.date),
            }
            for ranked_item, item in self.ranking
        ]
        return {"query": self.entry.question, "ranked_items": items, "metrics": self.metrics}


def evaluate_retrieval(
    corpus: Corpus, entries: Sequence[Entry], search: Search, profile: Profile, journal: Journal
) -> Iterator[RetrievalResult]:
    if search.writer is None and (search.expand or search.time_aware):
        raise InputError("--expand and --time-aware need a model: name one with --writer")
    if isinstance(profile, Official) and type(search.retriever) is Bm25:
        search = replace(search, retriever=Okapi(rerank=search.retriever.rerank))
    by_session = search.items == "session"

    def generate_completions(prompts: Sequence[Prompt]) -> list[Completion]:
        assert search.writer is not None
        return journal.generate(search.writer, prompts)

    for entry in entries:
        document_store, sessions = (
            search.create_document_store(generate_completions, journal.cost_counter),
            profile.get_sessions(entry),
        )
        turns = [corpus.spool.get_turns(session_ref.spool_index) for session_ref in sessions]
        for session_index, session_ref in enumerate(sessions):
            document_store.add_session(
                Session(
                    str(session_index), session_ref.date, profile.get_indexed_turns(turns[session_index], by_session)
                )
            )
        try:
            (items,) = search.rank_for_questions(
                document_store, [Question(entry.question, entry.date)], generate_completions
            )
        except CallFailed as error:
            raise MemspanError(f"question {entry.id}: {error}") from error
        ranking = [
            (
                profile.identify_item(
                    sessions[session_index], turns[session_index], None if by_session else item.indexed_turns.start
                ),
                item,
            )
            for item in items
            for session_index in [int(item.session.id)]
        ]
        if isinstance(search.retriever, OracleRetriever):
            ranking.sort(key=lambda pair: (not pair[0].is_gold, pair[0].session_id not in entry.evidence_ids))
        ranked_items = [ranked_item for ranked_item, _ in ranking]
        yield RetrievalResult(
            entry,
            ranking,
            profile.compute_metrics(entry, ranked_items, by_session),
            profile.is_scorable(entry, ranked_items),
        )
