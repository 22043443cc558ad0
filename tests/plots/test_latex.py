"""LaTeX tables and figure environments, compiled in a two-column article."""

import re
import shutil
import subprocess

import pytest

from memspan.plots import Report
from memspan.plots.latex.tables import format_latex_table
from tests.plots import stores
from tests.plots.stores import FORMULA, make_answer, make_part, write_store

needs_pdflatex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")


def compile_article(directory, body, packages="booktabs"):
    """Assert that `body` compiles without an overfull box."""
    preamble = rf"\documentclass[twocolumn]{{article}}\usepackage{{{packages}}}"
    (directory / "paper.tex").write_text(f"{preamble}\n\\begin{{document}}\n{body}\n\\end{{document}}\n")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "-draftmode", "paper.tex"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", check=False)
    assert re.findall(r"^(?:!|Overfull|LaTeX Warning: Float too large).*", process.stdout, re.M) == []
    assert process.returncode == 0


def format_tables(directory):
    return {name: format_latex_table(table) for name, table in Report([directory])._tables.items()}


def test_special_characters_are_escaped(special_text_page):
    text = (special_text_page.parent / "tables/by_length.tex").read_text()
    assert r"=1+1 \$x\_\{ \& 5\%" in text
    assert r"\#\textbar{}\textasciitilde{}\textasciicircum{}\textbackslash{}" in text
    assert r"\textless{}i\textgreater{}\$" in text
    assert text.isascii()


def test_decision_table_has_a_panel_heading_and_marks_in_place_of_columns(tmp_path):
    correct_counts = {"full": 20, "truncate": 2, "rag": 19}
    arms = {
        name: [make_answer(stream < count, stream, working_bytes=2048, read_tokens=10) for stream in range(20)]
        for name, count in correct_counts.items()
    }
    text = format_tables(write_store(tmp_path, arms))["decision"]
    rows = [line.split(" & ") for line in text.splitlines() if " & " in line]
    assert rows[0] == ["arm", "accuracy", "", "working", r"tokens \\"]
    assert [(row[0], row[2]) for row in rows[1:]] == [("full", "$^*$"), ("rag", r"$^\dagger$"), ("truncate", "")]
    assert r"\itshape needle $\cdot$ SmolLM2-135M, at 256 tokens" in text
    assert r"$^\dagger$~not told apart from the best" in text


@needs_pdflatex
def test_tables_fit_one_column_with_booktabs_alone(tmp_path, budget_directory, twelve_arm_directory):
    names = [FORMULA, "[a] `b --c \x07 é ą 时间 \N{GREEK SMALL LETTER ALPHA}=0.5", "W" * 90, r"\input{x}\\ " * 9]
    fields = {"working_bytes": 2**30 - 2**20, "read_tokens": 99_999, "cost_usd": 0.012, "write_cost_usd": 0.5}
    answers = [make_answer(1, stream, question_type=name, **fields) for stream, name in enumerate(names)]
    arms = {make_part("strategy", f"rag,k={index}", name=name): answers for index, name in enumerate(names)}
    directories = [
        *(budget_directory, twelve_arm_directory, stores.write_longmemeval_store(tmp_path / "benchmark")),
        write_store(tmp_path / "names", arms, make_part("task", "kv", name=" ".join(names))),
    ]
    tables = [text for directory in directories for text in format_tables(directory).values()]
    compile_article(tmp_path, "\n".join(tables))


@needs_pdflatex
def test_written_table_and_figure_compile_in_floats(tmp_path):
    arms = {FORMULA: [make_answer(1), make_answer(None, length=512, status="overflow")]}
    write_store(tmp_path, arms, make_part("task", "kv", name=FORMULA))
    Report([tmp_path], titles=False, footnotes=False, width="one-column").write()
    body = r"\begin{table}\caption{Memories}\input{tables/decision.tex}\end{table}\input{figures/accuracy_by_length}"
    compile_article(tmp_path, body, "booktabs,graphicx")
