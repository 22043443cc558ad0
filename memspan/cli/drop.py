import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from memspan.cli import filters
from memspan.cli.output import print_stderr
from memspan.cli.report import write_report
from memspan.cli.show import print_arms
from memspan.errors import InputError, MemspanError


def drop_answers(
    run_directory: Annotated[Path, Argument(metavar="DIR", help="A run directory.")],
    task: filters.TaskFilter = None,
    strategy: filters.StrategyFilter = None,
    model: filters.ModelFilter = None,
    length: filters.LengthFilter = None,
    memory_budget: filters.BudgetFilter = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
) -> None:
    """Remove the answers that match every option given. Models' replies are kept, so running them again is free."""
    from memspan.store.row_filter import RowFilter
    from memspan.sweep.dropping import DropPlan

    row_filter = RowFilter.parse_options(
        task=task, strategy=strategy, model=model, length=length, memory_budget=memory_budget
    )
    if not row_filter:
        raise InputError("say what to drop, with --strategy, --model, --length, --task or --memory-budget")
    drop_plan = DropPlan(run_directory, row_filter)
    answer_count = sum(arm.status_counts.total() for arm in drop_plan.arms)
    print(f"This removes {answer_count:,} answers from {run_directory}. The models' replies are kept.")
    print_arms(drop_plan.arms)
    if not (yes or (sys.stdin.isatty() and typer.confirm("Remove them?"))):
        raise MemspanError("nothing was removed; add --yes to confirm")
    for note in drop_plan.drop_answers():
        print_stderr(f"Note: {note}")
    print(f"Removed {answer_count:,} answers.")
    if (run_directory / "report.html").exists():
        write_report([run_directory])
