"""`full` and `recurrent` on one recurrent model count once."""

import pytest
from pandas.testing import assert_frame_equal

from memspan.plots import Report
from tests.plots.stores import make_answer, make_part, write_store


def make_answers(lengths, **fields):
    return [make_answer(stream > 1, stream, length, **fields) for length in lengths for stream in range(9)]


def test_stored_full_and_recurrent_equal_recurrent_alone(tmp_path):
    control_arms = {"none": [make_answer(0, stream, length) for length in (256, 512, 1024) for stream in range(9)]}
    failed_answer = make_answer(None, 0, 512, status="error")
    duplicate_arms = {
        "full": make_answers([256, 512], evidence_seen=True),
        "recurrent": [failed_answer, *make_answers([512, 1024])[1:]],
    }
    report = Report([write_store(tmp_path / "both", duplicate_arms | control_arms)])
    single_arms = {"recurrent": make_answers([256, 512, 1024])}
    expected_tables = Report([write_store(tmp_path / "one", single_arms | control_arms)]).tables()
    assert {"differences", "failures"} < expected_tables.keys()
    for name, table in report.tables().items():
        assert_frame_equal(table, expected_tables[name])
    assert any("count once, as recurrent" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("model", "is_state"),
    [
        (make_part("model", "hf:mamba", fixed_state=True), True),
        (make_part("model", "rwkv:weights.pth"), True),
        (make_part("model", "twin:rwkv", window=None), True),
        (make_part("model", "twin:attention", window=65536), False),
    ],
)
def test_full_on_a_fixed_state_has_the_failure_causes_of_recurrent(tmp_path, model, is_state):
    write_store(tmp_path, {"full": [make_answer(0, evidence_seen=True)]}, model=model)
    failures = Report([tmp_path]).tables()["failures"]
    assert failures.loc[0, "wrong, cause unknown" if is_state else "seen but misread"] == 1


def test_different_versions_are_not_merged(tmp_path):
    arms = {make_part("strategy", "full #2", kind="full"): make_answers([256]), "recurrent": make_answers([256])}
    assert len(Report([write_store(tmp_path, arms)]).summary()) == 2
