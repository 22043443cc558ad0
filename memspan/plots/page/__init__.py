"""Renders report.html, a self-contained file that works offline, and a report's view in a notebook."""

import base64
import gzip
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps

from memspan.plots.figures.captions import format_checkpoint_title
from memspan.plots.figures.layout import RenderedChart
from memspan.plots.page.reproduction import Reproduction
from memspan.plots.results import Results
from memspan.plots.tables.table import Table
from memspan.plots.warnings import ReportWarning

MAX_PAGE_BYTES = 9_000_000
_INLINE_IMAGE_SHARE = 0.2  # of the page's bytes, for figures that are visible without JavaScript
_MIN_ANSWER_SHARE = 0.05  # of the page's bytes, which files may not use
_MAX_TABLE_ROWS = 200  # shown at first; a button shows the rest
_FILES_PLACEHOLDER, _ANSWERS_PLACEHOLDER = "<files>", "<answers>"  # stored text is escaped, so it cannot contain these


def render_page(
    results: Results,
    tables: Mapping[str, Table],
    rendered_charts: Sequence[RenderedChart],
    warnings: Sequence[ReportWarning],
    reproduction: Reproduction,
    files: Mapping[str, bytes],
) -> str:
    """`files` are the report's other files, by relative path. They are embedded, except PNGs, which the page draws."""
    chart_names = [rendered_chart.chart.name for rendered_chart in rendered_charts]
    image_uris = (_encode_image_uri(files[f"figures/{name}.svg"]) for name in chart_names)
    inline_uris = _take_within_size(image_uris, _INLINE_IMAGE_SHARE * MAX_PAGE_BYTES)
    page = _render_template(
        "report.html",
        name=", ".join(Path(source.directory).resolve().name for source in results.sources),
        results=results,
        critical_warnings=[warning.message for warning in warnings if warning.severity == "critical"],
        other_warnings=[warning.message for warning in warnings if warning.severity != "critical"],
        tables=tables,
        table_records={name: _build_json_records(table) for name, table in tables.items()},
        charts=rendered_charts,
        image_uris=dict(zip(chart_names, inline_uris, strict=False)),
        reproduction=reproduction,
        answer_count=sum(len(panel.all_rows) for panel in results.panels),
    )
    free_bytes = MAX_PAGE_BYTES - len(page.encode(errors="replace"))
    embedded_files = {path: content for path, content in files.items() if not path.endswith(".png")}
    embedded_files |= {path: json.dumps(value).encode() for path, value in _iter_script_data(tables, rendered_charts)}
    files_json = _encode_files(embedded_files, free_bytes - _MIN_ANSWER_SHARE * MAX_PAGE_BYTES)
    encoded_answers = (str(htmlsafe_json_dumps(answer, separators=(",", ":"))) for answer in results.sampled_answers)
    answers_json = f"[{','.join(_take_within_size(encoded_answers, free_bytes - len(files_json)))}]"
    return page.replace(_FILES_PLACEHOLDER, files_json).replace(_ANSWERS_PLACEHOLDER, answers_json)


def render_notebook_view(
    tables: Mapping[str, Table], rendered_chart: RenderedChart | None, warnings: Sequence[ReportWarning]
) -> str:
    return _render_template(
        "notebook.html",
        tables=[tables[name] for name in ("decision", "loss") if name in tables],
        rendered_chart=rendered_chart,
        image_uri=rendered_chart and _encode_image_uri(rendered_chart.encode_image("svg")),
        warnings=warnings,
    )


def _render_template(template_name: str, **variables: Any) -> str:
    return _get_environment().get_template(template_name).render(variables)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_json"] = lambda value: json.dumps(value, indent=2, ensure_ascii=False)
    environment.globals |= {"get_row_limit": _get_row_limit, "format_checkpoint_title": format_checkpoint_title}
    return environment


def _get_row_limit(table: Table) -> int:
    """Return the number of rows of each section that are shown at first."""
    if table.name == "decision":
        return max(len(section.text_frame) for section in table.sections)
    return max(_MAX_TABLE_ROWS // len(table.sections), 20)


def _encode_image_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _build_json_records(table: Table) -> list[dict[str, Any]]:
    # pandas serialises NaN and infinity as null.
    return json.loads(table.numeric_frame.head(_MAX_TABLE_ROWS).to_json(orient="records"))


def _iter_script_data(tables: Mapping[str, Table], charts: Sequence[RenderedChart]) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each figure's tooltips, and of the rows that each long section omits at first."""
    for rendered_chart in charts:
        points_by_box = [
            [{"x": round(72 * x, 1), "y": round(72 * y, 1), "text": text} for x, y, text in box.tooltips]
            for box in rendered_chart.boxes
        ]
        yield f"tooltips/{rendered_chart.chart.name}", points_by_box
    for table in tables.values():
        for index, section in enumerate(table.sections):
            if len(section.text_frame) > (row_limit := _get_row_limit(table)):
                yield f"rows/{table.name}/{index}", section.get_short_frame()[row_limit:].astype(str).values.tolist()


def _encode_files(files: Mapping[str, bytes], max_bytes: float) -> str:
    """Return a JSON object of gzipped files. Past `max_bytes`, the largest are omitted, and SVG and CSV files last."""
    encoded_files = {path: base64.b64encode(gzip.compress(content, 6, mtime=0)) for path, content in files.items()}
    paths = sorted(files, key=lambda path: (not path.endswith((".svg", ".csv")), len(encoded_files[path])))
    members = (f'"{path}":"{encoded_files[path].decode()}"' for path in paths)
    return f"{{{','.join(_take_within_size(members, max_bytes))}}}"


def _take_within_size(texts: Iterable[str], max_bytes: float) -> Iterator[str]:
    """Yield the leading `texts`, which are ASCII, that fit `max_bytes` with a separator after each."""
    for text in texts:
        if (max_bytes := max_bytes - len(text) - 1) < 0:
            return
        yield text
