import json
from statistics import fmean

import pytest

from memspan.specs import Builder
from tests.samples import make_record, write_json


@pytest.fixture
def task(tmp_path):
    records = [
        make_record(question_id, "Where is my loom?", "attic", "My loom is in the attic.", ["Rain.", "Sun."])
        for question_id in ("a", "b", "c_abs", "d")
    ]
    evidence_turns = records[-1]["haystack_sessions"][0]
    evidence_turns[0]["has_answer"], evidence_turns[1]["has_answer"] = False, True  # only the assistant states it
    return f"longmemeval:{write_json(tmp_path / 'data.json', records)}"


def test_json_names_its_inputs_and_the_official_scripts_means(run_cli, task, tmp_path):
    _, stdout, _ = run_cli("retrieve", "--task", task, "--profile", "official", "--json", "--out", "log")
    record = json.loads(stdout)
    assert (record["task"], record["retriever"], record["profile"]) == (task, "bm25", "official")
    assert record["checksum"] == Builder().build("task", task).fingerprint()["sha256"]
    assert (record["questions"], sorted(record["excluded"].values()), record["ndcg@5"]) == (2, [1, 1], 1)
    assert (record["covers_history@1"], record["covers_history@3"]) == (0, 1)
    rows = [
        row for row in map(json.loads, (tmp_path / "log").read_text().splitlines()) if "_abs" not in row["question_id"]
    ]
    expected = fmean(row["retrieval_results"]["metrics"]["session"]["ndcg_any@5"] for row in rows)
    assert record["print_retrieval_metrics"]["ndcg@5"] == expected == pytest.approx(2 / 3)


def test_table_flags_a_k_that_covers_the_history_and_explains_exclusions(run_cli, task):
    _, stdout, stderr = run_cli("retrieve", "--task", task, "--profile", "official")
    assert stdout.count("k covers the whole history for 2 of 2 questions") == 5
    assert "2 of 4 questions are excluded: 1 for abstention, 1 for no evidence" in stderr
    assert "NDCG@5 0.667" in stderr
