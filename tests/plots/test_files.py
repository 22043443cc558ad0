"""The files that a report writes."""

import csv
import json
import re
from itertools import pairwise

import pytest
from markdown_it import MarkdownIt

from memspan.errors import InputError
from memspan.plots import Report, page
from memspan.plots.figures.layout import RenderedChart
from memspan.store.writing import ArmIds, RunWriter
from tests.plots import stores
from tests.plots.stores import FORMULA, MARKUP, make_answer, make_part, write_store


def read_embedded_data(path):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    match = re.search(r'<script id="data" type="application/json">(.*?)</script>', path.read_text(), re.S)
    return json.loads(match[1], parse_constant=reject_constant)


def test_figures_and_tables_are_written_in_all_formats(special_text_page):
    report, output_directory = Report([special_text_page.parent]), special_text_page.parent
    for directory, names, suffixes in (
        ("figures", report.figures(), ("png", "svg", "pdf", "csv")),
        ("tables", report.tables(), ("csv", "md", "tex")),
    ):
        assert {path.name for path in (output_directory / directory).iterdir()} == {
            f"{name}.{suffix}" for name in names for suffix in suffixes
        }
    assert (output_directory / "figures/accuracy_by_length.png").read_bytes().startswith(b"\x89PNG")
    assert b"/Type3" not in (output_directory / "figures/accuracy_by_length.pdf").read_bytes()


def test_page_embeds_data_as_json(special_text_page):
    data = read_embedded_data(special_text_page)
    assert [row["overall_accuracy"] for row in data["tables"]["comparison"]] == [1, 0.5]
    assert [row["response"] for row in data["answers"]] == [MARKUP] * 24


def test_csv_escapes_formulas(special_text_page):
    cells = {
        cell
        for path in special_text_page.parent.glob("*/*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    }
    assert {f"'{FORMULA}", "'@type"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]


def test_figure_labels_disable_mathtext(special_text_page):
    # This label is invalid as mathtext.
    figure = Report([special_text_page.parent]).figures()["accuracy_by_length"]
    (label,) = [text for text in figure.legends[0].get_texts() if text.get_text() == FORMULA]
    assert not label.get_parse_math()


def test_markdown_escapes_special_characters(special_text_page):
    tokens = MarkdownIt().enable("table").parse((special_text_page.parent / "tables/comparison.md").read_text())
    cells = [token.children for previous_token, token in pairwise(tokens) if previous_token.type == "td_open"]
    assert {child.type for children in cells for child in children} == {"text"}
    assert f"{FORMULA} · twin:mine" in ["".join(child.content for child in children) for children in cells]


def test_exported_tables_include_model_warning(special_text_page):
    assert "has not learned" in (special_text_page.parent / "tables/comparison.md").read_text()


def test_rewrite_deletes_only_stale_manifest_files(tmp_path):
    output_directory = tmp_path / "out"
    Report([write_store(tmp_path / "a", {"full": [make_answer(1)]})]).write(output_directory)
    (output_directory / "figures/mine.png").write_text("kept")
    write_store(tmp_path / "empty", {})
    report = Report([tmp_path / "empty"])
    assert "There are no answers yet." in report.write(output_directory).read_text()
    assert [path.name for path in output_directory.glob("*/*")] == ["mine.png"]
    assert report.summary().empty


def test_report_reads_snapshot_of_active_run(tmp_path):
    write_store(tmp_path, {"full": [make_answer(1)]})
    with RunWriter(tmp_path) as writer:
        arm = ArmIds(
            *(
                writer.register_part(arm_part)[0]
                for arm_part in (stores.NEEDLE_TASK, make_part("strategy", "full"), stores.MODEL)
            )
        )
        writer.add_rows(arm, [make_answer(None, 1)[0]])
        report = Report([tmp_path])
        writer.add_rows(arm, [make_answer(None, 2)[0]])
        assert read_embedded_data(report.write())["total"] == 2
    assert report.summary()["coverage"].tolist() == ["50% of 2"]


@pytest.mark.parametrize(
    "arms",
    [
        {"full": [make_answer(None, status="overflow", evidence_age=9, facts=1)]},
        {"full": [make_answer(None, status="error")], "rag": [make_answer(1, 1, 512, memory_bytes=0)]},
        {"full": [make_answer(1, question_type="absent", unanswerable=True)]},
        {"none": [make_answer(0, length=0, history_tokens=0, evidence_age=0, facts=0, gold_loglik=float("-inf"))]},
        {"full": [make_answer(1, length=0, question_type="arm"), make_answer(1, length=64, question_type="")]},
    ],
    ids=["all overflow", "nothing shared", "only absent keys", "zeros", "odd types"],
)
@pytest.mark.parametrize("model", [stores.MODEL, make_part("model", "none")], ids=["reader", "no reader"])
@pytest.mark.filterwarnings("error")
def test_degenerate_runs_produce_report(tmp_path, monkeypatch, arms, model):
    monkeypatch.setattr(RenderedChart, "encode_image", lambda *_: b"")  # saving is the slow part, and is tested above
    report = Report([write_store(tmp_path, arms, model=model)])
    assert len(read_embedded_data(report.write())["answers"]) == sum(map(len, arms.values()))
    assert "nan" not in report.summary().to_string().lower()


def test_sample_respects_size_limit_and_includes_rare_outcomes(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_PAGE_BYTES", 1_000_000)
    answers = [make_answer(1, index % 20, question=index, recalled="<" * 2000) for index in range(500)]
    path = Report([write_store(tmp_path, {"full": [*answers, make_answer(None, 21, status="error")]})]).write()
    data = read_embedded_data(path)
    assert path.stat().st_size <= 1_000_000
    assert 1 < len(data["answers"]) < data["total"] == 501
    assert {row["outcome"] for row in data["answers"]} == {"correct", "error"}


def test_unwritable_directory_raises_input_error(tmp_path):
    write_store(tmp_path, {})
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write the report"):
        Report([tmp_path]).write(tmp_path / "file")
