"""Scores a hypothesis file from any system."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import AliasChoices, Field

from memspan.benchmark.fields import Id, LenientModel, Text
from memspan.benchmark.longmemeval.corpus import Entry
from memspan.benchmark.longmemeval.task import build_task
from memspan.benchmark.records import iter_json_records, validate_record
from memspan.errors import InputError
from memspan.files import require_file
from memspan.judges.base import Case, Judge, JudgeRunner
from memspan.judges.model import ModelJudge
from memspan.store import Verdict
from memspan.store.writing import RunWriter
from memspan.text.replies import strip_reasoning

COLUMNS = ("Questions", "Accuracy", "Judged", "Not judged", "Missing")
_MAX_LISTED_IDS = 8


class _Hypothesis(LenientModel):
    question_id: Id
    hypothesis: Text | None = Field(validation_alias=AliasChoices("hypothesis", "response"))
    status: Any = None
    error: Any = None

    @property
    def answer(self) -> str:
        """The hypothesis without its reasoning."""
        return strip_reasoning(self.hypothesis or "") or ""

    @property
    def has_failed(self) -> bool:
        return not self.answer.strip() or bool(self.error) or self.status in ("overflow", "error")


@dataclass(frozen=True)
class JudgingResult:
    judge: str
    rows: list[dict[str, Any]]  # the file's rows, each with `autoeval_label`
    table: list[tuple[str, ...]]
    notes: list[str]
    failures: list[str]


@dataclass(frozen=True)
class HypothesisFile:
    records: list[tuple[dict[str, Any], _Hypothesis]]  # each as it was read, and validated
    entries: Mapping[str, Entry]
    cases: dict[int, Case]  # by record index


def read_hypotheses(path: Path, task_spec: str | None) -> HypothesisFile:
    records = [
        (raw_record, validate_record(_Hypothesis, raw_record, location))
        for location, raw_record in iter_json_records(require_file(path))
    ]
    if task_spec is None:
        raise InputError("name the data set that the file answers, as in --task longmemeval:oracle")
    entries = build_task(task_spec).corpus.entries
    if not any(row.question_id in entries for _, row in records):
        raise InputError(f"none of the question ids in {path} is in {task_spec}")
    cases = {
        row_index: Case(entry.question, entry.gold, row.answer)
        for row_index, (_, row) in enumerate(records)
        if (entry := entries.get(row.question_id)) and not row.has_failed
    }
    return HypothesisFile(records, entries, cases)


def judge_hypotheses(file: HypothesisFile, runner: JudgeRunner, journal_directory: Path | None) -> JudgingResult:
    """`journal_directory` caches a model judge's replies, so that a retry makes no repeated call."""
    records, entries, cases, judge = file.records, file.entries, file.cases, runner.judge
    with (
        RunWriter(journal_directory)
        if journal_directory and not judge.is_judged_on_commit
        else nullcontext() as journal_store
    ):
        verdicts_by_index = dict(zip(cases, runner.judge_cases(list(cases.values()), journal_store), strict=True))
    verdicts = [verdicts_by_index.get(row_index, Verdict(None)) for row_index in range(len(records))]

    scores: dict[str, list[float | None]] = {}
    for (_, row), verdict in zip(records, verdicts, strict=True):
        scores.setdefault(row.question_id, []).append(verdict.score)
    row_counts = Counter(row.question_id for _, row in records)
    failed_ids = dict.fromkeys(row.question_id for _, row in records if row.has_failed and row.question_id in entries)
    is_official = isinstance(judge, ModelJudge) and bool(judge.official)
    unjudged_ids = [question_id for question_id in scores if question_id in entries and None in scores[question_id]]
    notes = [
        _format_id_list(
            "questions have a null label, which the official print_qa_metrics.py counts as wrong",
            unjudged_ids if is_official else [],
        ),
        _format_id_list("questions have no answer, from an overflow or a failed call", list(failed_ids)),
        _format_id_list(
            "questions are missing from the file",
            [question_id for question_id in entries if question_id not in row_counts],
        ),
        _format_id_list(
            "question ids are repeated; each counts once, as the mean of its rows",
            [question_id for question_id in row_counts if row_counts[question_id] > 1],
        ),
        _format_id_list(
            "question ids are not in the data set, and are not judged",
            [question_id for question_id in row_counts if question_id not in entries],
        ),
    ]
    return JudgingResult(
        judge=judge.label,
        rows=[
            {**raw_record, "hypothesis": raw_record.get("hypothesis", row.hypothesis)}
            | {"autoeval_label": _build_autoeval_label(judge, verdict)}
            for (raw_record, row), verdict in zip(records, verdicts, strict=True)
            # The official scripts omit an unknown id from their output, and fail on one in their input.
            if row.question_id in entries or not is_official
        ],
        table=_build_accuracy_table(entries.values(), scores, failed_ids),
        notes=[note for note in notes if note],
        failures=[verdict.failure for verdict in verdicts if verdict.failure],
    )


def _build_autoeval_label(judge: Judge, verdict: Verdict) -> dict[str, Any]:
    label: dict[str, Any] = {"model": judge.label, "label": None if verdict.score is None else bool(verdict.score)}
    if isinstance(judge, ModelJudge):  # the official scripts check `model` against the bare model name
        label |= {"model": judge.target.spec.target or judge.label, "judge": judge.label}
    return label if verdict.reply is None else label | {"reply": verdict.reply}


def _format_id_list(description: str, ids: list[str]) -> str:
    ellipsis = ", ..." if len(ids) > _MAX_LISTED_IDS else ""
    return f"{len(ids)} {description}: {', '.join(ids[:_MAX_LISTED_IDS])}{ellipsis}" if ids else ""


def _build_accuracy_table(
    entries: Iterable[Entry], scores: dict[str, list[float | None]], failed_ids: Iterable[str]
) -> list[tuple[str, ...]]:
    entries = list(entries)
    valid_scores = {
        question_id: [score for score in question_scores if score is not None]
        for question_id, question_scores in scores.items()
    }
    question_types = sorted({entry.question_type for entry in entries})
    groups = {
        question_type: [entry for entry in entries if entry.question_type == question_type]
        for question_type in question_types
    }
    groups |= {"abstention": [entry for entry in entries if entry.unanswerable], "overall": entries}
    table, type_accuracies = [], []
    for group_name, group in groups.items():
        judged_scores = [fmean(valid_scores[entry.id]) for entry in group if valid_scores.get(entry.id)]
        missing_count = sum(entry.id not in scores for entry in group)
        question_counts = (len(judged_scores), len(group) - len(judged_scores) - missing_count, missing_count)
        table.append((group_name, f"{fmean(judged_scores):.3f}" if judged_scores else "-", *map(str, question_counts)))
        type_accuracies += [fmean(judged_scores)] if judged_scores and group_name in question_types else []
    task_average = f"{fmean(type_accuracies):.3f}" if type_accuracies else "-"
    table.append((f"task-averaged ({len(type_accuracies)} of {len(question_types)} types)", task_average, "", "", ""))
    if unanswered_count := sum(not valid_scores[question_id] for question_id in failed_ids):
        overall_scores = [fmean(question_scores) for question_scores in valid_scores.values() if question_scores]
        overall_scores += [0.0] * unanswered_count
        table.append(
            ("with unanswered questions as wrong", f"{fmean(overall_scores):.3f}", str(len(overall_scores)), "", "")
        )
    return table
