"""The code and severity of a report's warnings."""

import json

import pytest

from memspan.plots import Report
from memspan.plots.loading import load_results
from memspan.plots.warnings import collect_warnings
from tests.plots.stores import make_answer, make_part, write_store


def test_warnings_have_codes_and_only_model_warning_is_critical(tmp_path):
    answers = [make_answer(1, dropped=2), make_answer(None, 1, status="error"), make_answer(None, 2)]
    write_store(tmp_path, {"rag": answers}, model=make_part("model", "twin:mine", warning="has not learned"))
    warnings = collect_warnings(load_results([tmp_path], None))
    assert [(warning.code, warning.severity) for warning in warnings] == [
        ("invalid_model", "critical"),
        ("error_answers", "warning"),
        ("unjudged_answers", "warning"),
        ("missing_verdicts", "warning"),
        ("dropped_items", "warning"),
        ("few_streams", "warning"),
    ]
    assert Report([tmp_path]).warnings == [warning.message for warning in warnings]


def get_messages(directory, code):
    return [warning.message for warning in collect_warnings(load_results([directory], None)) if warning.code == code]


def test_cut_replies_are_counted_for_each_arm(tmp_path):
    cut_answers = [make_answer(None, stream, finish_reason="length") for stream in range(3)]
    other_answers = [make_answer(1, 3, finish_reason="length"), make_answer(None, 4, finish_reason="stop")]
    write_store(tmp_path, {"full": cut_answers + other_answers, "rag": cut_answers[:1], "none": other_answers[:1]})
    (cut_message,), (declined_message,) = (get_messages(tmp_path, code) for code in ("cut_replies", "missing_verdicts"))
    assert ": 3 of 5 in full, 1 of 1 in rag. " in cut_message
    assert declined_message.endswith("no clear answer, and a model as judge may: 1 of 5 in full.")


def test_generation_settings_are_shown_and_checked(tmp_path):
    def make_reply(stream, device="cuda:0", dtype="bfloat16", **sampling):
        return make_answer(1, stream, device=device, dtype=dtype, sampling=json.dumps({"temperature": 0} | sampling))

    arms = {
        "full": [make_reply(0, max_tokens=64), make_reply(1, "cuda:1", max_tokens=1024)],
        "truncate": [make_reply(0, temperature="server default"), make_answer(None, 1, status="overflow")],
        "rag": [make_reply(0, temperature=0.7), make_reply(1, "cpu", "float32")],
    }
    settings = Report([write_store(tmp_path, arms)]).tables()["settings"]
    assert settings[["replies", "sampling", "device", "dtype", "kernel"]].to_numpy().tolist() == [
        [2, "max_tokens=64 to 1024, temperature=0", "cuda:0 or cuda:1", "bfloat16", ""],
        [1, "temperature=server default", "cuda:0", "bfloat16", ""],
        [2, "temperature=0 to 0.7", "cpu or cuda:0", "bfloat16 or float32", ""],
    ]
    for code, expected_arms in (("sampled_replies", ["truncate", "rag"]), ("mixed_hardware", ["rag", "rag"])):
        assert [message.partition(": ")[2].split()[0] for message in get_messages(tmp_path, code)] == expected_arms


@pytest.mark.parametrize(("model", "expected_count"), [("openai:o3", 1), ("hf:gpt2", 0), ("none", 0)])
def test_unrecorded_temperature_is_unknown_unless_decoding_was_local(tmp_path, model, expected_count):
    write_store(tmp_path, {"full": [make_answer(1)], "rag": [make_answer(1)]}, model=make_part("model", model))
    assert len(get_messages(tmp_path, "unknown_temperature")) == expected_count


@pytest.mark.parametrize(
    ("labels", "expected_count"), [(("rag", "rag #2"), 1), (("rag,embedder=a #1.pt", "rag,embedder=a #2.pt"), 0)]
)
def test_only_a_final_label_number_denotes_a_version(tmp_path, labels, expected_count):
    write_store(tmp_path, {make_part("strategy", label, kind="rag"): [make_answer(1)] for label in labels})
    assert len(get_messages(tmp_path, "multiple_versions")) == expected_count
