from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from memspan.cli.output import exit_if_errors, exit_on_interrupt, print_stderr, print_table
from memspan.cli.report import write_report

Specs = list[str] | None
DryRun = Annotated[bool, Option("--dry-run", help="Print calls, tokens, memory and money; run nothing.")]
TokenBudget = Annotated[str | None, Option(help="Stop, resumably, after spending this many tokens.")]


def run_sweep(
    sweep: Annotated[
        str | None, Argument(metavar="[PRESET | SWEEP.toml | DIR]", help="Options below override it.")
    ] = None,
    task: Annotated[Specs, Option(help="What to ask, such as needle. Repeatable.")] = None,
    strategy: Annotated[
        Specs, Option(help="A memory, such as truncate,window=1k or truncate,window=256..4k. Repeatable.")
    ] = None,
    model: Annotated[Specs, Option(help="A reader, such as hf:NAME. Repeatable.")] = None,
    lengths: Annotated[Specs, Option(help="Checkpoints in reference tokens, such as 1k,4k.")] = None,
    facts: Annotated[Specs, Option(help="Checkpoints in facts instead, for probes.")] = None,
    memory_budget: Annotated[
        Specs, Option(help="Limits on working bytes, such as 64k,1m. Each strategy is fitted to each.")
    ] = None,
    streams: Annotated[int | None, Option(help="Independent histories for each probe. [default: 5]")] = None,
    questions: Annotated[int | None, Option(help="Questions at each checkpoint. [default: 8 for probes]")] = None,
    limit: Annotated[int | None, Option(help="A seeded sample of a data set, across question types.")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    judge: Annotated[str | None, Option(help="match, or any model. [default: match]")] = None,
    tokenizer: Annotated[str | None, Option(help="Counts lengths: world or hf:NAME. [default: world]")] = None,
    out: Annotated[Path | None, Option(help="The run directory. [default: runs/PRESET or runs/TASK]")] = None,
    keep_prompts: Annotated[bool | None, Option("--keep-prompts", help="Store each exact prompt.")] = None,
    loglik: Annotated[bool | None, Option("--loglik", help="Store the gold answer's log-likelihood.")] = None,
    allow_invalid: Annotated[
        bool | None, Option("--allow-invalid", help="Also run invalid arms, such as a twin on an untrained task.")
    ] = None,
    dry_run: DryRun = False,
    token_budget: TokenBudget = None,
    workers: Annotated[int | None, Option(help="Episodes and requests at once, or Ray workers. [default: 16]")] = None,
    executor: Annotated[str | None, Option(help="local or ray. [default: local]")] = None,
    ray_address: Annotated[str | None, Option(help="Join this Ray cluster instead of starting one.")] = None,
) -> None:
    """Stream histories through memories, and draw the report. Repeat the command to resume."""
    overrides = {name: value for name, value in locals().items() if name not in ("sweep", "dry_run")}

    from rich.console import Console

    from memspan.sweep.plan import make_plan
    from memspan.sweep.runner import execute_plans
    from memspan.sweep.sources import load_sweeps

    plans = list(map(make_plan, load_sweeps(sweep, overrides)))
    if dry_run:
        from memspan.sweep.dry_run import estimate_costs

        for plan in plans:
            for note in plan.notes:
                print_stderr(note)
            print_estimates(estimate_costs(plan))
        return
    with exit_on_interrupt():
        outcome = execute_plans(plans, Console(stderr=True))
    write_report([outcome.directory])
    exit_if_errors(outcome.errors)


def print_estimates(rows: Iterable[Sequence[str]]) -> None:
    from memspan.sweep.dry_run import COLUMNS

    print_table(COLUMNS, rows, "Upper bounds, assuming that every reply reaches its token limit")
