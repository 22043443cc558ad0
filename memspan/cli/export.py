import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

from typer import Argument, Option

from memspan.cli import filters
from memspan.cli.output import open_output, print_stderr
from memspan.errors import InputError
from memspan.store import RunReader
from memspan.store.reading import COLUMNS
from memspan.store.schema import ROLES
from memspan.store.spreadsheet import escape_formula

Rows = Iterable[dict[str, Any]]
# The other formats hold all rows in memory, so they must not read prompts.
_BRIEF_COLUMNS = (
    "episode",
    "loop_collapsed",
    "task",
    "strategy",
    "model",
    "length",
    "memory_budget",
    "question_id",
    "response",
    "status",
)


def export_run(
    run_directories: Annotated[list[Path], Argument(metavar="DIR...", help="Run directories.")],
    format: Annotated[
        Literal["jsonl", "csv", "history", "longmemeval", "histories"] | None,
        Option(
            help="Result rows; any task's histories and questions, for history:; or LongMemEval's hypotheses or "
            "data file. "
            "[default: csv for a .csv file, else jsonl]"
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="[default: standard output]")] = None,
    task: filters.TaskFilter = None,
    strategy: filters.StrategyFilter = None,
    model: filters.ModelFilter = None,
    length: filters.LengthFilter = None,
    memory_budget: filters.BudgetFilter = None,
    judge: filters.JudgeChoice = None,
) -> None:
    """Write the answers of one or more runs. Figures and LaTeX tables are in DIR/figures and DIR/tables."""
    from memspan.store.merged_rows import iter_merged_rows
    from memspan.store.row_filter import SIZE_COLUMNS, RowFilter, open_runs

    format = format or ("csv" if out and out.suffix.lower() == ".csv" else "jsonl")
    row_filter = RowFilter.parse_options(
        task=task, strategy=strategy, model=model, length=length, memory_budget=memory_budget
    )
    if format in ("history", "histories") and len(run_directories) > 1:
        raise InputError(
            f"--format {format} rebuilds the histories of one run directory, and {len(run_directories)} are given"
        )
    with open_runs(run_directories, judge, row_filter) as readers, open_output(out) as file:
        rows: Rows = iter_merged_rows(readers, COLUMNS if format in ("jsonl", "csv") else _BRIEF_COLUMNS)
        if format == "csv":
            csv_writer = csv.writer(file)
            csv_writer.writerow(COLUMNS)
            csv_writer.writerows(map(escape_formula, row.values()) for row in rows)
        elif format == "histories":
            _write_histories(readers[0], _require_single_group(rows, ("task", "length")), file)
        else:
            if format == "longmemeval":
                rows = _iter_hypotheses(_require_single_group(rows, (*ROLES, *SIZE_COLUMNS)))
            elif format == "history":
                rows = _iter_history_records(readers[0], list(rows))
            file.writelines(json.dumps(row) + "\n" for row in rows)


def _require_single_group(rows: Rows, columns: tuple[str, ...]) -> list[dict[str, Any]]:
    """Require one value in each of `columns`: LongMemEval's scripts silently pool rows with the same question id."""
    from memspan.store.sweeps import format_option

    row_list = list(rows)
    if not row_list:
        raise InputError("no answers match the export filters")
    for column in columns:
        if len(values := dict.fromkeys(str(row[column] or 0) for row in row_list)) > 1:
            raise InputError(
                f"this format supports one {column}; choose with {format_option(column)} from: {'; '.join(values)}"
            )
    return row_list


def _iter_hypotheses(rows: list[dict[str, Any]]) -> Rows:
    if len({row["question_id"] for row in rows}) < len(rows):
        raise InputError(
            f"{rows[0]['task']} repeats its question ids, so it cannot be exported as LongMemEval hypotheses"
        )
    failed_rows = [row for row in rows if row["status"] in ("overflow", "error")]
    if failed_rows:
        print_stderr(
            f"{len(failed_rows)} of {len(rows)} questions have no answer. "
            "Their hypotheses are empty, and have a status."
        )
    for row in rows:
        status = {"status": row["status"]} if row["status"] in ("overflow", "error") else {}
        yield {"question_id": row["question_id"], "hypothesis": row["response"], **status}


def _iter_history_records(store: RunReader, rows: list[dict[str, Any]]) -> Rows:
    from memspan.sweep.history_export import iter_history_records

    is_closed_loop = any(row["loop_collapsed"] is not None for row in rows)  # then each arm has its own histories
    columns = ("task", "strategy", "model", "memory_budget") if is_closed_loop else ("task",)
    return iter_history_records(store, _require_single_group(rows, columns))


def _write_histories(store: RunReader, rows: list[dict[str, Any]], file: TextIO) -> None:
    from memspan.benchmark.longmemeval.histories import build_official_records

    task = next(part for part in store.get_parts() if part.role == "task" and part.label == rows[0]["task"])
    records = build_official_records(task, rows[0]["length"], dict.fromkeys(row["question_id"] for row in rows))
    for record_index, record in enumerate(records):
        file.write((",\n" if record_index else "[") + json.dumps(record))
    file.write("]\n")
