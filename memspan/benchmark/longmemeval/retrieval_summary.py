"""The means of a retrieval evaluation, with what a reader needs to interpret them."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from memspan.benchmark.longmemeval.profiles import DEPTHS, Metrics
from memspan.benchmark.longmemeval.retrieval import RetrievalResult
from memspan.errors import InputError

METRIC_NAMES = ("recall_any", "recall_all", "ndcg")
_ABSTENTION = "abstention"
_NO_EVIDENCE = "no evidence that this profile counts"


@dataclass
class RetrievalSummary:
    level: str  # "session" or "turn"
    _scored_metrics: list[Metrics] = field(default_factory=list)
    _answerable_metrics: list[Metrics] = field(default_factory=list)
    _item_counts: list[int] = field(default_factory=list)  # of each scored question's history
    _exclusion_counts: Counter[str] = field(default_factory=Counter)

    def add_result(self, result: RetrievalResult) -> None:
        metrics = result.metrics[self.level]
        if not result.entry.unanswerable:
            self._answerable_metrics.append(metrics)
        if result.is_scorable:
            self._scored_metrics.append(metrics)
            self._item_counts.append(
                len({item.session_id if self.level == "session" else item.id for item, _ in result.ranking})
            )
        else:
            self._exclusion_counts[_ABSTENTION if result.entry.unanswerable else _NO_EVIDENCE] += 1

    def build_record(self) -> dict[str, Any]:
        if not self._scored_metrics:
            raise InputError("none of the questions has evidence that this profile could score")
        return {
            "level": self.level,
            "questions": len(self._scored_metrics),
            "excluded": dict(self._exclusion_counts),
            **_compute_means(self._scored_metrics),
            **{f"covers_history@{k}": fmean(k >= count for count in self._item_counts) for k in DEPTHS},
            "print_retrieval_metrics": _compute_means(self._answerable_metrics),
        }

    def list_notes(self) -> list[str]:
        record, notes = self.build_record(), []
        if self._exclusion_counts:
            reasons = ", ".join(f"{count:,} for {reason}" for reason, count in self._exclusion_counts.items())
            total_count = record["questions"] + self._exclusion_counts.total()
            notes.append(f"{self._exclusion_counts.total():,} of {total_count:,} questions are excluded: {reasons}.")
        if self._exclusion_counts[_NO_EVIDENCE]:
            script_means = record["print_retrieval_metrics"]
            notes.append(
                "LongMemEval's print_retrieval_metrics.py includes those without evidence, with recall_all 1 and NDCG "
                f"0. On this log it gives recall_all@5 {script_means['recall_all@5']:.3f} and "
                f"NDCG@5 {script_means['ndcg@5']:.3f}."
            )
        return notes

    def format_rows(self) -> list[tuple[object, ...]]:
        """Return a row for each k: its `METRIC_NAMES`, and a note if k is at least the length of some histories."""
        record, rows = self.build_record(), []
        for k in DEPTHS:
            covered_count = sum(k >= count for count in self._item_counts)
            note = f"k covers the whole history for {covered_count:,} of {record['questions']:,} questions"
            rows.append((k, *(f"{record[f'{name}@{k}']:.3f}" for name in METRIC_NAMES), note if covered_count else ""))
        return rows


def _compute_means(metrics: list[Metrics]) -> Metrics:
    return {name.replace("ndcg_any", "ndcg"): fmean(values[name] for values in metrics) for name in metrics[0]}
