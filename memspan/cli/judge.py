import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from memspan.cli.output import (
    exit_if_errors,
    exit_on_interrupt,
    get_journal_path,
    open_output,
    print_stderr,
    print_table,
)
from memspan.cli.report import write_report
from memspan.cli.run import DryRun, TokenBudget, print_estimates
from memspan.errors import InputError

if TYPE_CHECKING:
    from memspan.benchmark.longmemeval.hypotheses import HypothesisFile
    from memspan.judges.base import JudgeRunner


def judge_answers(
    source: Annotated[
        Path, Argument(metavar="DIR | HYPOTHESES.jsonl", help="A run directory, or any system's answers.")
    ],
    judge: Annotated[str, Option(help="match, or any model.")] = "match",
    task: Annotated[str | None, Option(help="For a file: the data set, such as longmemeval:oracle.")] = None,
    out: Annotated[Path | None, Option(help="For a file: where to write it with autoeval_label added.")] = None,
    workers: Annotated[int, Option(min=1, max=1024, help="Concurrent requests.")] = 16,
    dry_run: DryRun = False,
    token_budget: TokenBudget = None,
) -> None:
    """Score a run again without running it, or score a LongMemEval hypothesis file."""
    from memspan.judges.base import JudgeRunner, build_judge
    from memspan.specs import validate_settings
    from memspan.sweep.config import Sweep

    budget_tokens = validate_settings(Sweep, {"token_budget": token_budget}).token_budget
    if source.is_dir():
        if task or out:
            raise InputError(
                "--task and --out are for hypothesis files; a run directory already contains its gold answers"
            )
        _judge_directory(source, judge, workers, budget_tokens, dry_run)
        return
    from memspan.benchmark.longmemeval.hypotheses import read_hypotheses

    if budget_tokens and not (out or dry_run):
        raise InputError("--token-budget needs --out, beside which the verdicts paid for so far are kept")
    hypothesis_file = read_hypotheses(source, task)
    _judge_file(hypothesis_file, JudgeRunner(build_judge(judge), workers, budget_tokens), out, dry_run)


def _judge_directory(directory: Path, spec: str, workers: int, token_budget: int | None, dry_run: bool) -> None:
    from memspan.judges.base import build_judge
    from memspan.sweep.dry_run import estimate_judging_costs
    from memspan.sweep.judging import judge_again, list_unjudged_cases

    if dry_run:
        judge = build_judge(spec)
        print_estimates(estimate_judging_costs(judge, list_unjudged_cases(directory, judge)))
        return
    with exit_on_interrupt():
        failures = judge_again(directory, spec, workers, token_budget)
    write_report([directory])
    exit_if_errors(failures)


def _judge_file(hypothesis_file: HypothesisFile, runner: JudgeRunner, out: Path | None, dry_run: bool) -> None:
    from memspan.benchmark.longmemeval.hypotheses import COLUMNS, judge_hypotheses
    from memspan.sweep.dry_run import estimate_judging_costs

    if dry_run:
        print_estimates(estimate_judging_costs(runner.judge, list(hypothesis_file.cases.values())))
        return
    with exit_on_interrupt():
        result = judge_hypotheses(hypothesis_file, runner, out and get_journal_path(out))
    if out:
        with open_output(out) as file:
            file.writelines(json.dumps(row, default=float) + "\n" for row in result.rows)
    print_table(COLUMNS, result.table, f"Judged by {result.judge}")
    for note in result.notes:
        print_stderr(note)
    exit_if_errors(result.failures)
