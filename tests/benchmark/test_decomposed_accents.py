"""A file with decomposed accents, as macOS can save it, gives the same prompts and gold as a composed one."""

import json
import unicodedata

import pytest

from tests.benchmark.helmet_samples import ROW_FACTORIES

BABILONG_ROW = {"input": "Odile went to the garden.", "question": "Where is Odile?", "target": "garden"}
FILES = [
    *(("helmet", "rows.jsonl", json.dumps(make_row())) for make_row in ROW_FACTORIES.values()),
    ("babilong", "qa1.jsonl", json.dumps(BABILONG_ROW)),
    ("babilong", "qa1.txt", "1 Odile went to the garden.\n2 Where is Odile?\tgarden\t1\n"),
]


@pytest.mark.parametrize(("kind", "file_name", "text"), FILES, ids=[*ROW_FACTORIES, "babilong rows", "babi stories"])
def test_decomposed_accents_are_composed(run_sweep, tmp_path, kind, file_name, text):
    results = []
    for form in ("NFC", "NFD"):
        (path := tmp_path / form / file_name).parent.mkdir()
        accented_text = text.replace("Odile", "Odil\u00e9").replace("Gulls", "G\u00fclls")
        path.write_text(unicodedata.normalize(form, accented_text), encoding="utf-8")
        rows = run_sweep(task=f"{kind}:{path}", strategy="full", model="none", keep_prompts=True)
        results.append([(row["prompt"], row["gold"]) for row in rows])
    assert results[0] == results[1]
    assert not results[0][0][0].isascii()
