from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from memspan.cli import filters
from memspan.cli.output import print_stderr, print_table
from memspan.cli.report_cache import ReportCache


def run_report_command(
    directories: Annotated[list[Path], Argument(metavar="DIR...", help="Run directories.")],
    out: Annotated[Path | None, Option(help="Where to write. [default: the first directory]")] = None,
    task: filters.TaskFilter = None,
    strategy: filters.StrategyFilter = None,
    model: filters.ModelFilter = None,
    length: filters.LengthFilter = None,
    memory_budget: filters.BudgetFilter = None,
    judge: filters.JudgeChoice = None,
    threshold: Annotated[float | None, Option(help="An absolute score that ends the effective span.")] = None,
    at: Annotated[
        str | None,
        Option(
            metavar="LENGTH",
            help="The length, or number of facts, at which memories are compared. [default: the longest shared]",
        ),
    ] = None,
    questions: Annotated[
        int | None, Option(min=1, help="The questions about one history that the decision table prices. [default: 100]")
    ] = None,
    titles: Annotated[bool, Option(help="Draw titles. Without them, figures/NAME.tex has a caption.")] = True,
    footnotes: Annotated[bool, Option(help="Draw footnotes. Without them, figures/NAME.tex has a caption.")] = True,
    width: Annotated[
        Literal["one-column", "two-column"] | None, Option(help="The width of every figure: 3.25 or 6.75 inches.")
    ] = None,
) -> None:
    """Draw figures, tables and report.html, also for a run that is still going."""
    options = {name: value for name, value in locals().items() if name not in ("directories", "out")}
    # Defaults are omitted, so that the cache key equals that of the report that `memspan run` drew.
    given_options = {name: value for name, value in options.items() if value is not None and value is not True}
    write_report(directories, out, **given_options)


def write_report(directories: list[Path], output_directory: Path | None = None, **options: Any) -> None:
    """`options` are those of `Report`. A report that is up to date is not drawn again."""
    output_directory = output_directory or directories[0]
    cache = ReportCache(directories, output_directory, options)
    if (summary := cache.load_summary()) is None:
        from memspan.plots import Report

        report = Report(directories, **options)
        report.write(output_directory)
        tables = [
            (list(frame.columns), frame.astype(str).to_numpy().tolist(), title)
            for title, frame in report.list_terminal_tables()
        ]
        cache.save_summary(summary := {"tables": tables, "warnings": report.warnings})
    for columns, rows, title in summary["tables"]:
        print_table(columns, rows, title)
    for warning in summary["warnings"]:
        print_stderr(f"Note: {warning}")
    print_stderr(f"Figures (PNG, SVG, PDF) are in {output_directory / 'figures'}, and tables (CSV, LaTeX) beside them.")
    print(f"Report: {output_directory / 'report.html'}")
