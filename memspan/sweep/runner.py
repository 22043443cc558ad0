"""A whole run, from a plan to a judged store."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rich.console import Console

from memspan.errors import require_extra
from memspan.judges.base import JudgeRunner
from memspan.redaction import redact_secrets
from memspan.store.writing import RunWriter
from memspan.sweep.judging import judge_stored_answers
from memspan.sweep.local_executor import DEFAULT_WORKERS, LocalExecutor
from memspan.sweep.plan import Plan, make_plan
from memspan.sweep.progress import SweepProgress, print_line
from memspan.sweep.ray_executor import run_on_ray
from memspan.sweep.recorder import Recorder
from memspan.sweep.versions import get_package_versions


@dataclass(frozen=True)
class Outcome:
    directory: Path
    errors: list[str]  # one message for each answer or verdict that failed


def execute_plans(plans: Sequence[Plan], console: Console) -> Outcome:
    """`plans` share one directory and one token budget."""
    errors, tokens_used = [], 0.0
    for plan_index, plan in enumerate(plans):
        if plan_index:  # the questions of a data set depend on the lengths that are stored by now
            plan = make_plan(plan.sweep)
        plan_errors, tokens_used = _execute_plan(plan, console, tokens_used)
        errors += plan_errors
    return Outcome(plans[0].out, _redact_messages(errors))


def _execute_plan(plan: Plan, console: Console, tokens_used: float) -> tuple[list[str], float]:
    """Return the errors, and `tokens_used` with this plan's tokens added."""
    sweep = plan.sweep
    if sweep.executor == "ray":
        require_extra("ray", "--executor ray")
    with RunWriter(plan.out) as store:
        store.begin_invocation(plan.dump_settings(), get_package_versions())
        progress = SweepProgress(plan.arms, console)
        recorder = Recorder(plan, store, progress)
        for note in dict.fromkeys([*plan.notes, *recorder.notes]):
            print_line(console, note)
        with progress:
            if sweep.executor == "ray":
                tokens_used = run_on_ray(plan, recorder, tokens_used)
            else:
                tokens_used = LocalExecutor(plan, recorder, tokens_used).run_arms()
        runner = JudgeRunner(plan.judge, sweep.workers or DEFAULT_WORKERS, sweep.token_budget, tokens_used)
        failures = judge_stored_answers(store, runner, recorder.judge_id)
    return recorder.errors + failures, runner.tokens_used


def _redact_messages(messages: list[str]) -> list[str]:
    return list(map(cache(redact_secrets), messages))
