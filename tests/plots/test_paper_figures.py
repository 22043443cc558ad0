"""Figure options for papers, bars at one length, and coincident curves."""

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb

from memspan.errors import InputError
from memspan.plots import Report
from tests.plots.stores import make_answer, make_part, write_store
from tests.plots.test_figures import assert_text_legible, get_figure_texts


def make_curve(score, lengths=(256, 4096)):
    return [make_answer(score, stream, length) for stream in range(3) for length in lengths]


@pytest.fixture(scope="module")
def two_task_directory(tmp_path_factory):
    directory, model = tmp_path_factory.mktemp("two_tasks"), make_part("model", "twin:mine", warning="is untrained")
    for task in ("kv", "pets"):
        write_store(directory, {"full": make_curve(1), "rag": make_curve(1)}, make_part("task", task), model)
    return directory


def test_omitted_titles_and_footnotes_move_to_a_caption_file(two_task_directory, run_cli, tmp_path):
    arguments = "--no-titles", "--no-footnotes", "--width", "one-column"
    assert run_cli("report", two_task_directory, "--out", tmp_path, *arguments)[0] == 0
    assert 'width="234pt"' in (tmp_path / "figures/accuracy_by_length.svg").read_text()
    assert (
        r"\caption{Accuracy against history length: twin:mine. (a) kv; (b) pets. Judge: match. "
        r"Error bars: 95\% intervals over 3 streams, 3 answers a point.}"
    ) in (tmp_path / "figures/accuracy_by_length.tex").read_text()
    assert "--width one-column --no-titles --no-footnotes</pre>" in (tmp_path / "report.html").read_text()
    assert run_cli("report", two_task_directory, "--out", tmp_path)[0] == 0
    assert not list(tmp_path.glob("figures/*.tex"))


def test_figure_without_titles_keeps_panel_labels_and_warnings(two_task_directory):
    figure = Report([two_task_directory], titles=False, footnotes=False).figures()["accuracy_by_length"]
    warning = "twin:mine: is untrained."
    assert [text.get_text() for text in figure.texts] == ["(a) kv", warning, "(b) pets", warning]


@pytest.mark.parametrize(("width", "inches", "row_count"), [("one-column", 3.25, 2), ("two-column", 6.75, 1)])
def test_width_applies_to_the_whole_figure(two_task_directory, width, inches, row_count):
    figure = Report([two_task_directory], width=width).figures()["accuracy_by_length"]
    assert figure.get_figwidth() == inches
    assert len({axes.get_position().y0 for axes in figure.axes}) == row_count


def test_unknown_width_is_refused(two_task_directory):
    with pytest.raises(InputError, match="width must be one-column or two-column; got 'wide'"):
        Report([two_task_directory], width="wide")


@pytest.mark.parametrize("width", ["one-column", "two-column"])
def test_one_length_gives_a_bar_and_an_interval_for_each_arm(tmp_path, width):
    arms = {
        f"rag,k={k},retriever=[dense:org/a-very-long-name-of-an-embedding-model{k % 2}]": [
            make_answer(None, stream, evidence_seen=stream < k, evidence_age=stream * 30) for stream in range(8)
        ]
        for k in range(1, 9)
    }
    report = Report([write_store(tmp_path, arms, model=make_part("model", "none"))], width=width)
    figures = report.figures()
    assert list(figures) == ["evidence_by_length", "evidence_by_depth", "failures"]
    (axes,) = figures["evidence_by_length"].axes
    assert [bar.get_width() for bar in axes.patches] == [k / 8 for k in range(1, 9)]
    bounds = axes.lines[0].get_xdata().reshape(-1, 3)[:, :2]
    assert bounds.tolist() == report.tables()["by_length"][["low", "high"]].values.tolist()
    assert not any("…" in text for text in get_figure_texts(axes.figure))
    assert_text_legible(figures)


def test_one_answer_gives_one_figure(tmp_path):
    fields = {"evidence_age": 9, "facts": 2, "evidence_seen": True, "gold_loglik": -1, "working_bytes": 9, "seconds": 1}
    assert list(Report([write_store(tmp_path, {"full": [make_answer(1, **fields)]})]).figures()) == [
        "accuracy_by_length"
    ]


def test_each_of_four_equal_curves_is_visible_between_its_markers(tmp_path):
    write_store(tmp_path, dict.fromkeys(("full", "truncate", "rag", "summarise"), make_curve(1)))
    figure = Report([tmp_path]).figures()["accuracy_by_length"]
    (canvas := FigureCanvasAgg(figure)).draw()
    (left, y), (right, _) = figure.axes[0].transData.transform([(512, 1), (2048, 1)])
    pixels = np.asarray(canvas.buffer_rgba())[int(figure.bbox.height - y), int(left) : int(right), :3] / 255
    for handle in figure.legends[0].get_lines()[:4]:
        assert np.isclose(pixels, to_rgb(handle.get_color()), atol=0.1).all(axis=1).mean() > 0.15


def test_panels_share_a_legend_only_if_they_have_the_same_models(two_task_directory, tmp_path):
    assert len(Report([two_task_directory]).figures()["accuracy_by_length"].legends) == 1
    for task, model in (("kv", "hf:small"), ("pets", "hf:large")):
        write_store(tmp_path, {"full": make_curve(1)}, make_part("task", task), make_part("model", model))
    legends = Report([tmp_path]).figures()["accuracy_by_length"].legends
    assert len({legend.get_lines()[0].get_color() for legend in legends}) == 2
