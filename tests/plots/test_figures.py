"""The content and legibility of figures."""

from itertools import combinations

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from memspan.plots import Report
from memspan.plots.figures import build_charts
from memspan.plots.loading import load_results
from tests.plots import stores
from tests.plots.stores import make_answer, make_part, write_store


def load_chart_data(directory):
    return {chart.name: chart.numeric_frame for chart in build_charts(load_results([directory], None).panels)}


def get_figure_texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.fixture(scope="module")
def quickstart_figures(tmp_path_factory):
    return Report([stores.write_quickstart_store(tmp_path_factory.mktemp("quickstart"))]).figures()


@pytest.fixture(scope="module")
def twelve_arm_figures(twelve_arm_directory):
    return Report([twelve_arm_directory], width="one-column").figures()


def assert_text_legible(figures):
    for name, figure in figures.items():
        renderer = FigureCanvasAgg(figure).get_renderer()
        figure.draw_without_rendering()
        text_artists = [*figure.texts, *(text for legend in figure.legends for text in legend.get_texts())]
        for axes in figure.axes:
            for axis in (axes.xaxis, axes.yaxis):
                low, high = sorted(axis.get_view_interval())
                text_artists += [
                    axis.label,
                    *(tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high),
                ]
        boxes = [
            (artist.get_text(), artist.get_window_extent(renderer)) for artist in text_artists if artist.get_text()
        ]
        for text, box in boxes:
            assert all(figure.bbox.contains(*corner) for corner in box.corners()), f"{name}: {text} is cut off"
        for (first_text, first_box), (second_text, second_box) in combinations(boxes, 2):
            assert not first_box.padded(-1).overlaps(second_box.padded(-1)), (
                f"{name}: {first_text} overlaps {second_text}"
            )
        assert min(artist.get_fontsize() for artist in text_artists) >= 6


def test_quickstart_has_all_figures_with_legible_text(quickstart_figures):
    assert set(quickstart_figures) == {
        *(
            f"accuracy_by_{suffix}"
            for suffix in ("length", "age", "facts", "depth", "memory", "stored_bytes", "tokens", "seconds")
        ),
        *("evidence_by_length", "loglik_by_length", "loglik_by_age", "memory_by_length", "seconds_by_length"),
        "failures",
    }
    assert_text_legible(quickstart_figures)


@pytest.mark.parametrize(
    "build_store",
    [
        stores.write_longmemeval_store,
        stores.write_pets_store,
        stores.write_special_text_store,
    ],
)
def test_text_is_not_overlapping_or_clipped(tmp_path, build_store):
    assert_text_legible(Report([build_store(tmp_path)]).figures())


def test_one_column_figures_of_twelve_arms_are_legible(twelve_arm_figures):
    assert {figure.get_figwidth() for figure in twelve_arm_figures.values()} == {3.25}
    assert_text_legible(twelve_arm_figures)


def test_family_panels_mark_limits_and_overflow(quickstart_figures):
    figure = quickstart_figures["accuracy_by_length"]
    assert [axes.get_xscale() for axes in figure.axes] == ["log", "log"]
    expected = {"needle · SmolLM2-135M", "needle · twins", "truncate window 512", "trained to 1k", "overflow"}
    assert expected | {"model window 2k"} <= set(get_figure_texts(figure))
    (overflow_marker,) = [line for line in figure.axes[1].lines if line.get_marker() == "x"]
    assert overflow_marker.get_xdata()[0] == pytest.approx(4096, rel=0.1)


def test_model_window_is_converted_to_reference_tokens(tmp_path):
    answers = [make_answer(1, length=length, prompt_tokens=4 * length + 60) for length in (256, 1024)]
    figure = Report([write_store(tmp_path, {"full": answers})]).figures()["accuracy_by_length"]
    (window_line,) = [line for line in figure.axes[0].lines if line.get_label() == "model window 8k own tokens"]
    assert window_line.get_xdata()[0] == 2048


def test_overflow_ends_evidence_curve(tmp_path):
    answers = [
        make_answer(1, evidence_seen=True),
        make_answer(None, length=512, status="overflow", evidence_seen=False),
    ]
    chart_data = load_chart_data(write_store(tmp_path, {"full": answers}))["evidence_by_length"]
    assert chart_data[["answered", "overflowed"]].values.tolist() == [[1, 0], [0, 1]]


def test_censored_evidence_is_excluded(tmp_path):
    observations = [(256, True), (256, True), (512, True), (512, None), (1024, True)]
    answers = [
        make_answer(1, stream, length, evidence_seen=value, evidence_age=99)
        for stream, (length, value) in enumerate(observations)
    ]
    chart_data = load_chart_data(write_store(tmp_path, {"summarise": answers}))
    assert chart_data["evidence_by_length"]["length"].tolist() == [256, 1024]


def test_figure_captions_include_judge(quickstart_figures):
    assert all("Judge: match." in " ".join(get_figure_texts(figure)) for figure in quickstart_figures.values())


def test_arm_styles_are_consistent_and_unique(twelve_arm_figures):
    styles_by_label = {}
    for figure in twelve_arm_figures.values():
        for handle in (
            handle for legend in figure.legends for handle in legend.get_lines() if "·" in handle.get_label()
        ):
            styles_by_label.setdefault(" ".join(handle.get_label().split()), set()).add(
                (handle.get_color(), str(handle.get_marker()))
            )
    assert [len(styles) for styles in styles_by_label.values()] == [1] * 12
    assert len({marker for ((_, marker),) in styles_by_label.values()}) == 12


def test_figure_shows_chance_training_limit_and_model_warning(tmp_path):
    figure = Report([stores.write_pets_store(tmp_path)]).figures()["accuracy_by_facts"]
    assert {"chance", "trained to 32", "twin:mine: has not learned the task."} <= set(get_figure_texts(figure))
    assert any(set(line.get_ydata()) == {0.5} for line in figure.axes[0].lines)


def test_plotted_line_equals_accuracy(tmp_path):
    correct_counts = {256: 4, 1024: 3, 4096: 1}
    write_store(
        tmp_path,
        {
            "full": [
                make_answer(stream < correct_count, stream, length)
                for length, correct_count in correct_counts.items()
                for stream in range(4)
            ]
        },
    )
    (axes,) = Report([tmp_path]).figures()["accuracy_by_length"].axes
    (line,) = [line for line in axes.lines if line.get_marker() == "o"]
    assert line.get_xydata().tolist() == [[256, 1], [1024, 0.75], [4096, 0.25]]


def test_age_bins_do_not_straddle_window(tmp_path):
    answers = [make_answer(age <= 512, age, 2048, evidence_age=age) for age in range(32, 2049, 32)]
    chart_data = load_chart_data(write_store(tmp_path, {"truncate": answers}))
    age_data = chart_data["accuracy_by_age"]
    assert dict(zip(age_data["up_to"], age_data["accuracy"], strict=True)) == {256: 1, 512: 1, 1024: 0, 2048: 0}
    assert chart_data["accuracy_by_depth"]["accuracy"].iloc[[0, -1]].tolist() == [0, 1]


def test_unmodified_histories_are_plotted_at_median_length(tmp_path):
    write_store(
        tmp_path,
        {
            "rag": [
                make_answer(1, stream, 0, history_tokens=token_count)
                for stream, token_count in enumerate((900, 1000, 5000))
            ]
        },
    )
    assert load_chart_data(tmp_path)["accuracy_by_length"]["history_tokens"].tolist() == [1000]


def test_loglik_gain_requires_control_on_same_model(tmp_path):
    def make_loglik_answers(*values):
        return [
            make_answer(0, stream, length, gold_loglik=value)
            for stream, value in enumerate(values)
            for length in (256, 512)
        ]

    write_store(tmp_path, {"full": make_loglik_answers(-1, -2, -50), "none": make_loglik_answers(-4, -7)})
    write_store(tmp_path, {"full": make_loglik_answers(-1, -2, -6)}, model=make_part("model", "hf:other"))
    chart_data = load_chart_data(tmp_path)["loglik_by_length"].query("length == 256")
    assert chart_data[["loglik", "answered"]].values.tolist() == [[4, 2], [-3, 3]]
    assert ["gain" in measure for measure in chart_data["measure"]] == [True, False]


def test_pareto_front_uses_common_length_and_excludes_oracle(tmp_path):
    arms = {"full": (1, 900), "truncate": (0.5, 100), "rag": (0.4, 200), "none": (0, 0), "oracle": (1, 5)}
    answers = {
        name: [make_answer(score, stream, memory_bytes=memory_bytes) for stream in range(3)]
        for name, (score, memory_bytes) in arms.items()
    }
    answers["full"].append(make_answer(0, length=8192, memory_bytes=10**9))
    chart_data = load_chart_data(write_store(tmp_path, answers))["accuracy_by_memory"]
    assert set(chart_data["length"]) == {256}
    assert chart_data["strategy"][chart_data["on_front"]].tolist() == ["full", "truncate", "none"]


def test_run_without_reader_plots_evidence(tmp_path):
    names = list(load_chart_data(stores.write_longmemeval_store(tmp_path, has_reader=False)))
    assert names == [
        "evidence_by_length",
        "evidence_by_depth",
        "memory_by_length",
        "seconds_by_length",
        "evidence_by_type",
        "failures",
    ]


def test_user_rc_params_are_ignored_and_preserved(tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        figure = Report([write_store(tmp_path, {"full": [make_answer(1)]})]).figures()["accuracy_by_length"]
        assert matplotlib.rcParams["font.size"] == 30
    assert not np.any([text.get_usetex() or text.get_fontsize() > 10 for text in figure.findobj(Text)])
