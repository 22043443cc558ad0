"""The report of one or more run directories."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from memspan.errors import InputError
from memspan.plots.figures import build_charts
from memspan.plots.figures.chart import Chart
from memspan.plots.figures.layout import render_chart
from memspan.plots.figures.options import FigureOptions
from memspan.plots.latex.figures import format_latex_figure
from memspan.plots.latex.tables import format_latex_table
from memspan.plots.loading import load_results
from memspan.plots.output import write_files
from memspan.plots.page import render_notebook_view, render_page
from memspan.plots.page.reproduction import build_reproduction
from memspan.plots.results import Panel
from memspan.plots.tables import build_tables
from memspan.plots.tables.decision import DEFAULT_QUESTION_COUNT
from memspan.plots.tables.formats import format_csv, format_markdown
from memspan.plots.tables.summary import TitledFrame, build_summary, list_terminal_tables
from memspan.plots.warnings import collect_warnings
from memspan.specs.sizes import format_size, parse_size
from memspan.store.row_filter import FilterValue, RowFilter
from memspan.store.sweeps import format_arguments


class Report:
    """Figures, tables and an HTML page for a snapshot of the answers in `directories`.

    `judge` selects one of a directory's judges; the default is the most recently used. `threshold` is an absolute
    score in (0, 1] that ends an effective span, as in RULER; the default is 85% of the arm's initial score.
    `at` is the length, such as 4096 or "4k", at which scores are set against costs; under `--facts` it counts facts.
    The default is each panel's longest length that all of its arms were asked.
    `questions` is the number of questions about one history that the decision table prices.
    `task`, `strategy`, `model`, `length` and `memory_budget` select rows; each takes one value or several.
    `titles=False` and `footnotes=False` move that text from each figure to its caption, in `figures/NAME.tex`.
    `width` is "one-column" (3.25 inches) or "two-column" (6.75); by default it depends on the figure's panels.
    """

    def __init__(
        self,
        directories: Sequence[Path | str],
        *,
        judge: str | None = None,
        threshold: float | None = None,
        at: int | str | None = None,
        questions: int = DEFAULT_QUESTION_COUNT,
        task: FilterValue = None,
        strategy: FilterValue = None,
        model: FilterValue = None,
        length: FilterValue = None,
        memory_budget: FilterValue = None,
        titles: bool = True,
        footnotes: bool = True,
        width: str | None = None,
    ) -> None:
        self._figure_options = FigureOptions(titles, footnotes, width)
        paths = [
            Path(directory) for directory in ([directories] if isinstance(directories, str | Path) else directories)
        ]
        if not paths:
            raise InputError("directories is empty: a report needs at least one run directory")
        if threshold is not None and not 0 < threshold <= 1:
            raise InputError(f"threshold must be a score in (0, 1], such as 0.856; got {threshold}")
        if questions < 1:
            raise InputError(f"questions must be at least 1; got {questions}")
        row_filter = RowFilter.parse_options(
            task=task, strategy=strategy, model=model, length=length, memory_budget=memory_budget
        )
        self._first_directory, self._requested_judge = paths[0], judge
        questions_option = None if questions == DEFAULT_QUESTION_COUNT else questions
        options = {"threshold": threshold, "at": at, "questions": questions_option, "width": width}
        self._command_arguments = [
            *row_filter.list_arguments(),
            *(argument for name, value in options.items() for argument in format_arguments(name, value)),
            *(f"--no-{name}" for name, is_drawn in (("titles", titles), ("footnotes", footnotes)) if not is_drawn),
        ]
        self._results = load_results(paths, judge, None if at is None else _parse_length(at), row_filter)
        _check_requested_length(self._results.panels)
        self._tables = build_tables(self._results.panels, threshold, questions)
        self._warning_records = collect_warnings(self._results)
        self.warnings: list[str] = [warning.message for warning in self._warning_records]
        self.judges: list[str] = list(
            dict.fromkeys(panel.judge_name for panel in self._results.panels if panel.has_judge)
        )

    @cached_property
    def _charts(self) -> list[Chart]:
        return build_charts(self._results.panels)

    def figures(self) -> dict[str, Figure]:
        """Return the figures by name. Each call creates new objects, which the caller may modify."""
        return {chart.name: render_chart(chart, self._figure_options).figure for chart in self._charts}

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the numeric data of each table, as in its CSV file."""
        return {name: table.numeric_frame.copy() for name, table in self._tables.items()}

    def summary(self) -> pd.DataFrame:
        """Return the decision table with each memory's span, as formatted text."""
        return build_summary(self._tables)

    def list_terminal_tables(self) -> list[TitledFrame]:
        return list_terminal_tables(self._tables)

    def format_table(self, name: str) -> pd.DataFrame:
        """Return the formatted text of table `name`, as in its Markdown file; no rows if the report lacks it."""
        return self._tables[name].text_frame if name in self._tables else pd.DataFrame()

    def write(self, out: Path | str | None = None) -> Path:
        """Write `report.html`, `figures/` and `tables/` to `out` or the first directory. Return the page's path."""
        output_directory = self._first_directory if out is None else Path(out)
        files: dict[str, bytes] = {}
        rendered_charts = [render_chart(chart, self._figure_options) for chart in self._charts]
        for rendered_chart in rendered_charts:
            stem = f"figures/{rendered_chart.chart.name}"
            files |= {f"{stem}.{suffix}": rendered_chart.encode_image(suffix) for suffix in ("png", "svg", "pdf")}
            files[f"{stem}.csv"] = _encode_text(format_csv(rendered_chart.chart.numeric_frame))
            if rendered_chart.caption:
                files[f"{stem}.tex"] = _encode_text(format_latex_figure(rendered_chart))
        for name, table in self._tables.items():
            files[f"tables/{name}.csv"] = _encode_text(format_csv(table.numeric_frame))
            files[f"tables/{name}.md"] = _encode_text(format_markdown(table))
            files[f"tables/{name}.tex"] = _encode_text(format_latex_table(table))
        reproduction = build_reproduction(self._results.sources, self._command_arguments, self._requested_judge)
        page = render_page(self._results, self._tables, rendered_charts, self._warning_records, reproduction, files)
        write_files(output_directory, files | {"report.html": _encode_text(page)})
        return output_directory / "report.html"

    def _repr_html_(self) -> str:
        """IPython display hook: the decision table and the main figure."""
        rendered_chart = render_chart(self._charts[0], self._figure_options) if self._charts else None
        return render_notebook_view(self._tables, rendered_chart, self._warning_records)


def _encode_text(text: str) -> bytes:
    return text.encode(errors="replace")


def _parse_length(length: int | str) -> int:
    try:
        return parse_size(length)
    except ValueError as error:
        raise InputError(f"at: {error}") from None


def _check_requested_length(panels: Sequence[Panel]) -> None:
    requested_length = panels[0].requested_length if panels else None
    lengths = sorted({length for panel in panels for length in panel.rows["length"].unique()})
    if requested_length is not None and requested_length not in lengths:
        lengths_text = ", ".join(format_size(length) if length else "as given" for length in lengths)
        raise InputError(f"at: no answer has the length {format_size(requested_length)}. Lengths: {lengths_text}")
