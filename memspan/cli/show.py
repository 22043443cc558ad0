from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from memspan.cli import filters
from memspan.cli.output import escape_control_characters, print_stderr, print_table
from memspan.errors import InputError
from memspan.store import Part, RunReader
from memspan.store.reading import COLUMNS
from memspan.store.schema import ROLES, STATUSES

if TYPE_CHECKING:
    from memspan.store.overview import ArmOverview

_MAX_LISTED_ANSWERS = 40
_LIST_COLUMNS = ("id", "episode", "question_id", *ROLES, "memory_budget", "length", "status", "score", "evidence_loss")
_FIELD_COLUMNS = (
    *(*ROLES, "memory_budget", "length", "episode", "question_id", "question_type", "evidence_age", "evidence_seen"),
    *("evidence_loss", "status", "error", "score", "judge", "judge_reply", "finish_reason", "working_bytes"),
)
_TEXT_COLUMNS = ("question", "gold", "response", "raw_reply", "notes", "recalled", "prompt")
_MISSING_TEXTS = {
    "recalled": "(not stored: this memory is the whole history or a state)",
    "prompt": "(not stored: repeat the run with --keep-prompts)",
}


def show_run(
    run_directory: Annotated[Path, Argument(metavar="DIR", help="A run directory.")],
    question: Annotated[
        str | None, Option(metavar="ID", help="Print one answer: a question_id, or EPISODE/QUESTION_ID.")
    ] = None,
    wrong: Annotated[bool, Option("--wrong", help="List the wrong answers, and print the first.")] = False,
    task: filters.TaskFilter = None,
    strategy: filters.StrategyFilter = None,
    model: filters.ModelFilter = None,
    length: filters.LengthFilter = None,
    memory_budget: filters.BudgetFilter = None,
    judge: filters.JudgeChoice = None,
) -> None:
    """List a run's arms, lengths and counts; or print one answer, with its memory and its prompt."""
    from memspan.store.overview import list_arms
    from memspan.store.row_filter import RowFilter, open_runs
    from memspan.store.sweeps import StoredSweeps

    row_filter = RowFilter.parse_options(
        task=task, strategy=strategy, model=model, length=length, memory_budget=memory_budget
    )
    with open_runs([run_directory], judge, row_filter) as (reader,):
        if question is not None or wrong:
            _print_answers(reader, question, wrong)
            return
        print_arms(list_arms(reader))
        stored_sweeps = StoredSweeps.from_invocations(reader.get_invocations(), reader.get_parts())
    print(f"Judge: {reader.judge or 'none'}.")
    if stored_sweeps.python_objects:
        print(f"Only its program can repeat this run, which was given: {'; '.join(stored_sweeps.python_objects)}")
    elif stored_sweeps.groups:
        print(f"`memspan run {run_directory}` repeats or resumes:")
        for command in stored_sweeps.format_commands(str(run_directory)):
            print(f"  {escape_control_characters(command)}")


def print_arms(arms: Sequence[ArmOverview]) -> None:
    from memspan.specs import format_size

    rows = [
        {role: _format_part(part) for role, part in zip(ROLES, arm.parts, strict=True)}
        | {
            "budget": format_size(arm.memory_budget) if arm.memory_budget else "",
            "lengths": ", ".join(format_size(length) if length else "as given" for length in sorted(arm.lengths)),
            "streams": f"{len(arm.streams):,}",
            "answers": f"{arm.status_counts.total():,}",
        }
        | {status: _format_status_count(arm, status) for status in STATUSES[1:]}
        for arm in arms
    ]
    _print_records(rows)


def _format_status_count(arm: ArmOverview, status: str) -> str:
    has_nothing_to_judge = status == "unjudged" and arm.parts[-1].detail.get("kind") == "none"
    return f"{arm.status_counts[status]:,}" if arm.status_counts[status] and not has_nothing_to_judge else ""


def _format_part(part: Part) -> str:
    return f"{part.custom_name} ({part.label})" if part.custom_name else part.label


def _print_records(records: Sequence[Mapping[str, Any]]) -> None:
    """Print a table without its empty columns."""
    if not records:
        print("No answers.")
        return
    columns = [name for name in records[0] if any(record[name] not in ("", None) for record in records)]
    print_table(columns, (["" if record[name] is None else record[name] for name in columns] for record in records))


def _print_answers(reader: RunReader, question: str | None, requires_wrong_answer: bool) -> None:
    matches, example_id = [], None
    for row in reader.rows(_LIST_COLUMNS):
        question_id = row.pop("question_id")
        full_id = f"{row.pop('episode')}/{question_id}"
        example_id = example_id or full_id
        is_wrong = bool(row["evidence_loss"]) if row["score"] is None else row["score"] < 1
        is_requested = question is None or question.replace(" / ", "/") in (question_id, full_id)
        if is_requested and (is_wrong or not requires_wrong_answer):
            matches.append({"question": full_id, **row})
    if not matches and question is None:
        print("No wrong answers.")
        return
    if not matches:
        hint = f" An id looks like {example_id}." if example_id else ""
        raise InputError(f"{reader.directory} has no answer with that --question among these rows.{hint}")
    (answer,) = reader.rows(COLUMNS, [matches[0]["id"]])
    if len(matches) > 1:
        _print_records([match | {"id": None} for match in matches[:_MAX_LISTED_ANSWERS]])
        print_stderr(
            f"{len(matches):,} answers match, and the first follows. Choose another with --question EPISODE/ID, "
            "--task, --strategy, --model, --length or --memory-budget."
        )
    for name in _FIELD_COLUMNS:
        if answer[name] is not None:
            print(escape_control_characters(f"{name}: {answer[name]}"))
    for name in _TEXT_COLUMNS:
        if (text := _MISSING_TEXTS.get(name) if answer[name] is None else answer[name]) is not None:
            print(escape_control_characters(f"\n--- {name} ---\n{text}"))
