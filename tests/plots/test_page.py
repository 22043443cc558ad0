"""The commands and texts of report.html, and the notebook view."""

import base64
import html
import re
import shlex

import memspan
from memspan.plots import Report
from memspan.store.writing import RunWriter
from tests.plots.stores import FORMULA, make_answer, make_part, write_store
from tests.plots.test_files import read_embedded_data


def read_commands(path, element_id="commands"):
    return html.unescape(re.search(f'<pre id="{element_id}">(.*?)</pre>', path.read_text(), re.S)[1]).split("\n\n")


def test_commands_on_the_page_repeat_the_run_and_its_report(tmp_path, run_cli, monkeypatch):
    strategies = ["truncate,window=64,128,label=Recent text", "oracle"]
    settings = {"task": "needle", "model": "none", "lengths": [256], "streams": 2, "seed": 7}
    result = memspan.run(strategy=strategies, out=tmp_path / "first run", progress=False, **settings)
    commands = read_commands(result.report(strategy="truncate", questions=5).write())
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert [run_cli(*shlex.split(command)[1:])[0] for command in commands] == [0, 0]
    repeated_table = (tmp_path / "elsewhere/runs/first run/tables/decision.csv").read_text()
    assert repeated_table == (tmp_path / "first run/tables/decision.csv").read_text()
    assert "Recent text window=64" in repeated_table
    assert "oracle" not in repeated_table


def test_page_lists_versions_revisions_and_python_objects(tmp_path):
    model = make_part(
        "model", "hf:org/m", spec="hf:org/m", fingerprint={"commit": "c0ffee"}, options={"revision": None}
    )
    retriever = {"spec": "dense:org/e", "fingerprint": {"commit": "facade"}}
    write_store(
        tmp_path, {make_part("strategy", "rag", options={"retriever": retriever}): [make_answer(1)]}, model=model
    )
    config = {"task": ["needle"], "strategy": ["rag", "Mine"], "model": ["hf:org/m"], "python_objects": ["Mine"]}
    with RunWriter(tmp_path) as writer:
        writer.begin_invocation(config, {"python": "3.14.1", "memspan": "0.3.0", "torch": "2.9.0+cpu"})
    path = Report([tmp_path]).write()
    assert "--model hf:org/m,revision=c0ffee " in read_commands(path)[0]
    assert read_commands(path, "install-2") == ["pip install torch==2.9.0"]
    for text in ("memspan 0.3.0 on Python 3.14.1", "<code>commit: facade</code>", "given Python objects: Mine."):
        assert text in path.read_text()


def test_shortened_text_states_how_many_characters_are_omitted(tmp_path):
    recalled_text = f"{'a' * 3000} [68,484 more characters] {'b' * 3000}"
    write_store(tmp_path, {"full": [make_answer(1, recalled=recalled_text, notes="n" * 5500)]})
    (answer,) = read_embedded_data(Report([tmp_path]).write())["answers"]
    assert answer["recalled"] == recalled_text
    assert answer["notes"] == f"{'n' * 2000} [1,500 more characters] {'n' * 2000}"


def test_result_shows_the_decision_table_and_main_figure_in_a_notebook(special_text_page):
    view = memspan.load(special_text_page.parent)._repr_html_()
    assert re.findall('<th scope="row">(.*?)</th>', view) == ["full", html.escape(FORMULA)]
    assert "has not learned &lt;the&gt; task" in view
    (image_data,) = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', view)
    assert base64.b64decode(image_data) == (special_text_page.parent / "figures/accuracy_by_length.svg").read_bytes()
