"""Formats tables as CSV and Markdown, escaping each format's special characters."""

import re

import pandas as pd

from memspan.plots.tables.table import Table
from memspan.store.spreadsheet import escape_formula

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_|<>&~$]|\](?=[(\[])")


def format_csv(frame: pd.DataFrame) -> str:
    text_columns = {
        name: column.map(escape_formula) for name, column in frame.items() if column.dtype.kind not in "biuf"
    }
    return frame.assign(**text_columns).to_csv(index=False, lineterminator="\n", float_format="%.10g")


def format_markdown(table: Table) -> str:
    def escape_text(text: str) -> str:
        return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)

    text_frame = table.text_frame
    header, *body = (
        [escape_text(" ".join(str(cell).split())) for cell in row]
        for row in (text_frame.columns, *text_frame.to_numpy())
    )
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
    return "\n".join([*lines, "", f"**{table.title}.** {escape_text(table.caption)}", ""])
