"""Labels with characters that the default font lacks."""

import warnings

import pytest

from memspan.plots import Report
from memspan.plots.figures import fonts, text
from tests.plots.stores import make_answer, write_store
from tests.plots.test_figures import get_figure_texts


@pytest.fixture
def set_fallback_families(monkeypatch):
    def clear_caches():
        for function in (fonts.get_font_families, fonts._has_glyph, text._measure_character_width):
            function.cache_clear()

    def set_families(*families):
        monkeypatch.setattr(fonts, "_CJK_FAMILIES", families)
        clear_caches()

    yield set_families
    clear_caches()


# matplotlib distributes STIXGeneral, which has a glyph for U+306E (hiragana) and for no ideograph,
# and cmss10, which has no bold weight.
@pytest.mark.parametrize(
    ("families", "expected_labels"),
    [(["Not Installed"], {r"\u306e", r"\u65f6\u95f4"}), (["cmss10", "STIXGeneral"], {"の", r"\u65f6\u95f4"})],
)
def test_label_uses_a_fallback_font_or_escapes(tmp_path, set_fallback_families, caplog, families, expected_labels):
    set_fallback_families(*families)
    answers = [make_answer(1, stream, question_type=label) for stream, label in enumerate(["の", "时间"])]
    report = Report([write_store(tmp_path, {"记忆": answers})])
    with warnings.catch_warnings(action="error"):
        report.write()
        assert expected_labels <= set(get_figure_texts(report.figures()["accuracy_by_type"]))
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
