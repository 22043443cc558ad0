"""Measure how often the rule-based judge agrees with GPT-4o-family verdicts on LongMemEval answers.

Usage: python perf/judge_agreement.py DATA_DIRECTORY [--fold tuning]

DATA_DIRECTORY contains `longmemeval/`. The reference verdicts are model-labelled, so they have errors of their own.
Pass `--fold tuning` while changing the rules, so that the held-out fold stays unseen.
"""

import argparse
import gzip
import hashlib
import json
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from memspan.judges.free_text import is_correct_response

FOLDS = ("tuning", "held-out")
_FOLD_SEED = "judge-2"
QuestionRecord = dict[str, Any]


class VerdictPair(NamedTuple):
    question_id: str
    question_type: str
    rule_label: bool | None
    model_label: bool


def get_fold(question_id: str) -> str:
    """Hold out a third of the questions. A question and its unanswerable (`_abs`) variant are in the same fold."""
    digest = hashlib.sha256(f"{_FOLD_SEED}/{question_id.removesuffix('_abs')}".encode()).hexdigest()
    return "held-out" if int(digest, 16) % 3 == 0 else "tuning"


def judge_response(record: QuestionRecord, response: str) -> bool | None:
    return is_correct_response(
        record["question"],
        str(record["answer"]),
        response,
        question_type=record["question_type"],
        unanswerable=record["question_id"].endswith("_abs"),
    )


def load_questions(data_directory: Path) -> dict[str, QuestionRecord]:
    with gzip.open(data_directory / "longmemeval" / "longmemeval_oracle_dev.json.gz") as file:
        return {record["question_id"]: record for record in json.load(file)}


def load_verdicts(data_directory: Path, fold: str) -> list[VerdictPair]:
    """Return the verdicts of the rules and of the model judge on `fold`, excluding preference questions."""
    questions = load_questions(data_directory)
    with gzip.open(data_directory / "longmemeval" / "judged_dev.jsonl.gz") as file:
        rows = [row for row in map(json.loads, file) if get_fold(row["question_id"]) == fold]
    return [
        VerdictPair(
            row["question_id"],
            record["question_type"],
            judge_response(record, row["hypothesis"]),
            bool(row["autoeval_label"]["label"]),
        )
        for row in rows
        if (record := questions[row["question_id"]])["question_type"] != "single-session-preference"
    ]


def compute_coverage(verdicts: list[VerdictPair]) -> float:
    return fmean(verdict.rule_label is not None for verdict in verdicts)


def compute_agreement(verdicts: list[VerdictPair]) -> float:
    return fmean(verdict.rule_label == verdict.model_label for verdict in verdicts if verdict.rule_label is not None)


def format_table_row(group_name: str, verdicts: list[VerdictPair]) -> str:
    rule_accuracy = fmean(verdict.rule_label for verdict in verdicts if verdict.rule_label is not None)
    bias = rule_accuracy - fmean(verdict.model_label for verdict in verdicts)
    coverage, agreement = compute_coverage(verdicts), compute_agreement(verdicts)
    return f"| {group_name} | {len(verdicts):,} | {coverage:.3f} | {agreement:.3f} | {bias:+.3f} |"


def print_table(fold: str, verdicts: list[VerdictPair]) -> None:
    groups: dict[str, list[VerdictPair]] = {}
    for verdict in sorted(verdicts, key=lambda verdict: verdict.question_type):
        groups.setdefault(verdict.question_type, []).append(verdict)
    groups["unanswerable (also in their types)"] = [
        verdict for verdict in verdicts if verdict.question_id.endswith("_abs")
    ]
    groups["**overall**"] = verdicts
    print(f"| Fold: {fold} | n | Judged | Agreement | Bias |\n|---|--:|--:|--:|--:|")
    print("\n".join(format_table_row(group_name, group) for group_name, group in groups.items() if group), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path, help="the directory that contains longmemeval/")
    parser.add_argument("--fold", choices=FOLDS, help="evaluate only this fold")
    arguments = parser.parse_args()
    try:
        for fold in [arguments.fold] if arguments.fold else FOLDS:
            print_table(fold, load_verdicts(arguments.data_directory, fold))
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing")
    print("Bias is the rules' accuracy on the answers that they judge, minus the model judge's on all answers.")


if __name__ == "__main__":
    main()
