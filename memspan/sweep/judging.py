"""Scores stored answers, without running them again."""

from collections.abc import Callable, Sequence
from pathlib import Path

from memspan.judges.base import Case, Judge, JudgeRunner, build_judge
from memspan.judges.long_form import decode_gold
from memspan.store import Row, RunReader, Verdict
from memspan.store.writing import RunWriter, UnjudgedAnswer
from memspan.sweep.plan import make_part
from memspan.sweep.rows import extract_stored_answer
from memspan.sweep.versions import get_package_versions

_NO_ANSWER_VERDICT = Verdict(None, "the reply ended before its answer")


def make_case(answer: Row | UnjudgedAnswer, response: str) -> Case:
    return Case(answer.question, decode_gold(answer.scoring), response)


def _make_cases_by_index(answers: Sequence[Row | UnjudgedAnswer]) -> dict[int, Case]:
    """Skip each reply from which no answer can be extracted."""
    return {
        index: make_case(answer, response or answer.response)
        for index, answer in enumerate(answers)
        if (response := extract_stored_answer(answer)) is not None
    }


def judge_answers(
    answers: Sequence[Row | UnjudgedAnswer], judge_function: Callable[[list[Case]], list[Verdict]]
) -> list[Verdict]:
    """A reply that has no answer is not passed to `judge_function`, and gets no score."""
    cases = _make_cases_by_index(answers)
    verdicts = dict(zip(cases, judge_function(list(cases.values())), strict=True))
    return [verdicts.get(index, _NO_ANSWER_VERDICT) for index in range(len(answers))]


def judge_stored_answers(store: RunWriter, runner: JudgeRunner, judge_id: int) -> list[str]:
    """Judge every answer that has no verdict from this judge, and return the errors of its failed calls."""
    failures = []
    for page in store.iter_unjudged_pages(judge_id):
        verdicts = judge_answers(page, lambda cases: runner.judge_cases(cases, store))
        store.add_verdicts(judge_id, {answer.id: verdict for answer, verdict in zip(page, verdicts, strict=True)})
        failures += [verdict.failure for verdict in verdicts if verdict.failure]
    return failures


def judge_again(directory: Path, spec: str, workers: int, token_budget: int | None = None) -> list[str]:
    """Earlier judges' verdicts stay in the store, and this judge becomes the one that reports use."""
    with RunReader(directory):  # refuses a directory that holds no run, before a store is created in it
        runner = JudgeRunner(build_judge(spec), workers, token_budget)
    with RunWriter(directory) as store:
        store.begin_invocation({"judge": spec}, get_package_versions())
        judge_id, _ = store.register_part(make_part(runner.judge))
        return judge_stored_answers(store, runner, judge_id)


def list_unjudged_cases(directory: Path, judge: Judge) -> list[Case]:
    """Return the cases that `judge_again` would pass to `judge`, without writing to `directory`."""
    with RunReader(directory) as reader:
        parts = reader.get_parts_by_id().items()
        reader.judge_id = next((part_id for part_id, part in parts if part.key in (judge.key, judge.format1_key)), 0)
        reader.allowed_values = {"model_id": [part_id for part_id, part in parts if part.detail.get("kind") != "none"]}
        rows = reader.select_columns(["status", *UnjudgedAnswer._fields])
        answers = [UnjudgedAnswer(*values) for status, *values in rows if status == "unjudged"]
    return list(_make_cases_by_index(answers).values())
