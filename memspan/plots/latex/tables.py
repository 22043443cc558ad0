"""Formats a table as `booktabs` tabulars that fill one column of a two-column article, in 8-point type."""

from collections.abc import Iterator, Sequence

import pandas as pd

from memspan.plots import formatting
from memspan.plots.latex.columns import LINE_WIDTH, Column, allocate_widths, split_columns, wrap_cell
from memspan.plots.latex.text import escape_latex
from memspan.plots.pairs import TOO_FEW_STREAMS
from memspan.plots.ranking import BEST, WORSE
from memspan.plots.tables.decision import NOT_TOLD_APART, format_question_count
from memspan.plots.tables.table import Section, Table

_MAX_LINE_COUNT = 50  # a tabular cannot break across pages
_MAX_SPANNING_WIDTH = 0.95 * LINE_WIDTH  # leaves room for italics or an indent
_KEY_COLUMNS = ("budget", "arm", "against", "length", "metric", "seed")
# These move to the panel's heading if they are constant, as do the key columns other than `arm`.
_CONTEXT_COLUMNS = ("coverage", "asked", "replies", "sampling", "device", "dtype", "kernel", "types averaged")
_MARK_COLUMN, _NOTE_COLUMN = "", "\0note"  # a note is a line across the table, below its row
_TEXT_COLUMNS = ("arm", "against", "metric", "verdict", "peak", "sampling", _MARK_COLUMN)
_VERDICT_MARKS = {
    BEST: ("\N{ASTERISK OPERATOR}", "best"),
    NOT_TOLD_APART: ("†", "not told apart from the best"),
    TOO_FEW_STREAMS: ("‡", "too few streams to tell apart from the best"),
    **dict.fromkeys(("control", "invalid"), ("°", "not ranked")),
}


def format_latex_table(table: Table) -> str:
    """Return the tabulars of `table`, preceded by its caption in a comment."""
    is_decision = table.name == "decision"
    frames = [section.get_short_frame(is_compact=True) for section in table.sections]
    if is_decision:
        frames = list(map(_mark_verdicts, frames))
    if table.name == "best_by_budget":
        frames = list(map(_move_lists_to_notes, table.sections, frames, strict=True))
    contexts = list(map(_extract_context, table.sections, frames, strict=True))
    # Consecutive panels with the same columns share a header.
    groups: list[list[tuple[str, pd.DataFrame]]] = []
    for context, frame in contexts:
        if not groups or list(groups[-1][0][1].columns) != list(frame.columns):
            groups.append([])
        groups[-1].append((context, frame))
    footnote = _format_decision_footnote(table) if is_decision else ""
    tabulars = [tabular for group in groups for tabular in _iter_tabulars(group)]
    lines = (
        rf"% \caption{{{escape_latex(f'{table.title}. {table.caption}')}}}",
        "% Needs booktabs.",
        r"\ifhmode\par\fi{\fontsize{8}{9.5}\selectfont\setlength{\tabcolsep}{0pt}\smallskip",
        "\\par\\medskip\n".join(tabulars) + r"\par",
        *([rf"\smallskip\noindent\parbox{{\linewidth}}{{\raggedright {escape_latex(footnote)}}}\par"] * bool(footnote)),
    )
    return "\n".join(lines) + "}\n"


def _mark_verdicts(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace the `verdict` column by a mark beside the score. The other verdicts are in the name or the score."""
    marks = frame["verdict"].map(lambda verdict: _VERDICT_MARKS.get(verdict, [""])[0])
    return frame.assign(verdict=marks).rename(columns={"verdict": _MARK_COLUMN})


def _move_lists_to_notes(section: Section, frame: pd.DataFrame) -> pd.DataFrame:
    """Lists of memories are too long for a column."""
    list_columns, panel = [NOT_TOLD_APART, "overflow"], section.panel
    short_names = {arm.memory_name: panel.get_legend_name(arm) for arm in panel.arms.values()}
    notes = [
        " ".join(
            f"{heading.capitalize()}: {'; '.join(short_names.get(name, name) for name in names.split('; '))}."
            for heading, names in row.items()
            if names
        )
        for row in frame[list_columns].to_dict("records")
    ]
    return frame.drop(columns=list_columns).assign(**{_NOTE_COLUMN: notes})


def _format_decision_footnote(table: Table) -> str:
    verdicts = {verdict for section in table.sections for verdict in section.text_frame["verdict"]}
    marks = dict(mark for verdict, mark in _VERDICT_MARKS.items() if verdict in verdicts)
    sentences = [f"{mark}\N{NO-BREAK SPACE}{text}." for mark, text in marks.items()]
    if WORSE in verdicts:
        sentences.append("Unmarked scores are significantly worse.")
    if any({"tokens", "cost"} & set(section.text_frame) for section in table.sections):
        question_count = table.sections[0].numeric_frame["questions"].iloc[0]
        sentences.append(f"Costs: one history and {format_question_count(question_count)}.")
    return " ".join(sentences)


def _extract_context(section: Section, frame: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """Return the panel's heading, with the constant columns of `frame`, and the other columns."""
    panel = section.panel
    constant_names = [
        name
        for name in frame
        if name != "arm" and name in (*_KEY_COLUMNS, *_CONTEXT_COLUMNS) and frame[name].nunique() == 1
    ]
    if "against" in constant_names or len(constant_names) == len(frame.columns) - 1:
        constant_names = [name for name in constant_names if name == "length"]
    texts = [panel.title + (f" ({panel.default_model_name} unless named)" if panel.default_model_name else "")]
    for name in constant_names:
        is_checkpoint = name == "length" and "length" in section.numeric_frame
        texts.append(
            formatting.format_checkpoint(section.numeric_frame["length"].iloc[0], panel.unit)
            if is_checkpoint
            else f"{name}: {frame[name].iloc[0]}"
        )
    return ", ".join(texts), frame.drop(columns=constant_names)


def _iter_tabulars(panels: Sequence[tuple[str, pd.DataFrame]]) -> Iterator[str]:
    """Yield as many tabulars as `panels`, which are (heading, frame) pairs with equal columns, need to fit a page."""
    frame = pd.concat([frame for _, frame in panels]).astype(str)
    panel_indices = [index for index, (_, panel_frame) in enumerate(panels) for _ in range(len(panel_frame))]
    notes = frame.pop(_NOTE_COLUMN).tolist() if _NOTE_COLUMN in frame else [""] * len(frame)
    columns = [Column(str(name), cells.tolist(), name in _TEXT_COLUMNS) for name, cells in frame.items()]
    key_columns = [column for column in columns if column.heading in _KEY_COLUMNS]
    for group in split_columns(key_columns, [column for column in columns if column.heading not in _KEY_COLUMNS]):
        widths = allocate_widths(group)
        header_row = _format_row([column.heading for column in group], group, widths, "b")
        rows = [
            _format_row(cells, group, widths, "t") + _format_spanning_text(note, len(group), r"\quad")
            for note, *cells in zip(notes, *(column.cells for column in group), strict=True)
        ]
        # Space the rows apart if some have several lines.
        row_gap = r"\addlinespace[2pt]" if any(_count_lines(row) > 1 for row in rows) else ""
        body, line_count = list[str](), 0.0
        for row_index, (row, panel_index) in enumerate(zip(rows, panel_indices, strict=True)):
            if body and line_count + _count_lines(f"{header_row}\n{row}") > _MAX_LINE_COUNT:
                yield _format_tabular(group, header_row, body)
                body, line_count = [], 0
            prefix = row_gap
            if not body or panel_index != panel_indices[row_index - 1]:
                heading = _format_spanning_text(panels[panel_index][0], len(group), r"\itshape")
                prefix, line_count = f"\\midrule{heading}\n{row_gap}", line_count + 0.6
            body.append(prefix + row)
            line_count += _count_lines(body[-1]) + 0.2 * bool(row_gap)
        yield _format_tabular(group, header_row, body)


def _format_row(cells: list[str], columns: list[Column], widths: list[float], position: str) -> str:
    """`position` aligns wrapped cells by their top ("t") or bottom ("b") line."""
    texts = []
    for cell, column, width in zip(cells, columns, widths, strict=True):
        lines = wrap_cell(cell, width)
        stacked_text = rf"\begin{{tabular}}[{position}]{{{_get_alignment(column)}}}{r'\\'.join(lines)}\end{{tabular}}"
        texts.append(stacked_text if len(lines) > 1 else lines[0])
    return " & ".join(texts) + r" \\"


def _format_spanning_text(text: str, column_count: int, style_command: str) -> str:
    """Return `text` as rows of zero width, so that it does not widen the last column."""
    lines = wrap_cell(text, _MAX_SPANNING_WIDTH) if text else []
    return "".join(f"\n\\multicolumn{{{column_count}}}{{l}}{{\\rlap{{{style_command} {line}}}}} \\\\" for line in lines)


def _count_lines(rows: str) -> int:
    """Return the typeset lines of `rows`. Each has as many as its highest cell."""
    return sum(
        1 + max(cell.count(r"\\") for cell in row.removesuffix(r" \\").split(" & "))
        for row in rows.splitlines()
        if row.endswith(r" \\")
    )


def _format_tabular(columns: list[Column], header: str, body: list[str]) -> str:
    alignments = "".join(map(_get_alignment, columns))
    opening_line = rf"\noindent\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{alignments}}}"
    return "\n".join([opening_line, r"\toprule", header, *body, r"\bottomrule", r"\end{tabular*}"])


def _get_alignment(column: Column) -> str:
    return "l" if column.is_text else "r"
