import gzip
import json
from collections import Counter
from datetime import datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from memspan import Checkpoint, InputError, Scope, render
from memspan.benchmark.fields import parse_date
from memspan.benchmark.longmemeval import corpus
from memspan.benchmark.records import iter_json_records
from memspan.conformance import TASK_CHECKS
from memspan.events import DEFAULT_REPLY_TOKENS
from memspan.specs import Builder
from memspan.text.reference_tokenizer import WorldTokenizer
from tests.samples import make_longmemeval_records, write_json
from tests.scripted import PROMPT_HASH_MODEL

fixture_reuse_settings = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)


def build_task(path, options=""):
    return Builder().build_and_prepare("task", f"longmemeval:{path}{options}")


def collect_events(path):
    return [list(episode.events()) for episode in build_task(path).select(Scope()).episodes]


def format_json_lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


def encode_edited_records(edit_record):
    records = make_longmemeval_records()
    for record in records:
        edit_record(record)
    return json.dumps(records).encode()


def uppercase_roles(record):
    for turn in (turn for session in record["haystack_sessions"] for turn in session):
        turn |= {"role": turn["role"].upper(), "extra": 1}


def reverse_sessions(record):
    for name in ("haystack_sessions", "haystack_dates", "haystack_session_ids"):
        record[name].reverse()


def encode_with_date_format(date_format):
    def edit_record(record):
        record["haystack_dates"] = [
            format(datetime(2023, 5, int(date[8:10]), 10), date_format) for date in record["haystack_dates"]
        ]

    return encode_edited_records(edit_record)


VARIANTS = {
    "byte-order mark": lambda records: b"\xef\xbb\xbf" + json.dumps(records).encode(),
    "CRLF": lambda records: json.dumps(records, indent=1).replace("\n", "\r\n").encode(),
    "JSON Lines with blank lines": lambda records: (
        b"\n \n" + format_json_lines(records).replace("\n", "\r\n\r\n").encode()
    ),
    "gzip": lambda records: gzip.compress(b"\xef\xbb\xbf" + format_json_lines(records).encode()),
    "roles in capitals, extra fields": lambda _: encode_edited_records(uppercase_roles),
    "sessions out of order": lambda _: encode_edited_records(reverse_sessions),
    "ISO dates": lambda _: encode_with_date_format("%Y-%m-%dT%H:%M:%SZ"),
    "dates in words": lambda _: encode_with_date_format("%d %B %Y, %H:%M"),
}


@pytest.mark.parametrize("check", TASK_CHECKS)
def test_task_passes_conformance_checks(longmemeval, check):
    check(f"longmemeval:{longmemeval}")


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variants_yield_identical_events(longmemeval, tmp_path, variant):
    path = tmp_path / "my data, copy.json"
    path.write_bytes(VARIANTS[variant](make_longmemeval_records()))
    assert collect_events(path) == collect_events(longmemeval)


@pytest.mark.parametrize(
    ("filler_count", "expected_checksum"),
    [(0, "95c2b6f1583c60b2"), (12, "3e6f8baea2896bdb")],
)
def test_checksum_matches_version_0_2_0(tmp_path, filler_count, expected_checksum):
    path = write_json(tmp_path / "data.json", make_longmemeval_records(filler=filler_count))
    assert build_task(path).corpus.checksum.startswith(expected_checksum)


def test_numeric_and_unicode_fields_are_parsed_as_text(tmp_path):
    (record,) = make_longmemeval_records(question_count=1)
    record |= {"question_id": 7, "answer": 3.0, "hash": 1 << 70, "question": "Où?\u2028日本 <|im_end|>"}
    path = tmp_path / "one.jsonl"
    path.write_text(format_json_lines([record], ensure_ascii=False), encoding="utf-8")
    (ask,) = collect_events(path)[0][-1].asks
    assert (ask.id, ask.gold.text, ask.question.text) == ("7", "3", record["question"])


json_values = st.recursive(
    st.text('[]{}"\\\n é\u2028', max_size=8) | st.integers(-9, 9) | st.none(),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text('["\\', max_size=2), children, max_size=3)
    ),
)


@fixture_reuse_settings
@given(st.lists(json_values, min_size=1, max_size=4), st.booleans(), st.integers(65_500, 65_540))
def test_json_reader_matches_standard_library(tmp_path, values, use_json_lines, padding):
    records = [{"padding": "[" * padding + '\\"' * 9, "value": value} for value in values]
    path = tmp_path / "records.json"
    path.write_text(
        format_json_lines(records, ensure_ascii=False) if use_json_lines else json.dumps(records), encoding="utf-8"
    )
    assert [record for _, record in iter_json_records(path)] == records


def test_size_limits_apply_per_record(tmp_path, monkeypatch):
    monkeypatch.setattr("memspan.benchmark.records.MAX_RECORD_BYTES", 1 << 20)
    monkeypatch.setattr("memspan.benchmark.records.MAX_RECORD_VALUES", 1000)
    records = [{"text": "9" * 500_000 + "," * 540_000}, *[{"values": [1] * 900}] * 100] * 3
    (tmp_path / "records.json").write_text(json.dumps(records))
    assert [record for _, record in iter_json_records(tmp_path / "records.json")] == records


@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda: json.dumps(make_longmemeval_records()).encode()[:-500], "record 8: the file is cut off"),
        (lambda: gzip.compress(json.dumps(make_longmemeval_records()).encode())[:-500], "cut off"),
        (
            lambda: encode_edited_records(lambda record: record["haystack_dates"].pop()),
            r"record 1 \(question q0\).*differ in length",
        ),
        (lambda: encode_edited_records(lambda record: record.update(question_id="same")), "record 2.*repeated"),
        (
            lambda: encode_edited_records(lambda record: record.update(question_date="01/02/2023")),
            "record 1.*question_date.*ambiguous",
        ),
        (lambda: encode_edited_records(lambda record: record.pop("answer")), "record 1.*answer is missing"),
        (lambda: json.dumps(make_longmemeval_records()).encode("utf-16"), "UTF-8"),
        (lambda: b'[{"question": "caf\xe9"}]', "UTF-8"),
        (lambda: b'[{"a": NaN}]', "holds NaN"),
        (lambda: b"[1]", "record 1: it is not a JSON object"),
        (lambda: b"question,answer", "not valid JSON"),
        (lambda: b"\n", "no records"),
        (lambda: b"[" * 1_000_000, "nested deeper"),
        (lambda: b'[{"a": "' + b"x" * 3_000_000, "larger than the limit"),
        (lambda: b'[{"a": [' + b"[]," * 200_000, "more than the limit of 50,000 values"),
        (lambda: b'[{"a": ' + b"9" * 5000 + b"}]", "1,000 digits"),
    ],
)
def test_invalid_file_error_names_path_record_and_cause(tmp_path, monkeypatch, make_content, message):
    monkeypatch.setattr("memspan.benchmark.records.MAX_RECORD_BYTES", 1 << 20)
    monkeypatch.setattr("memspan.benchmark.records.MAX_RECORD_VALUES", 50_000)
    path = tmp_path / "invalid.json"
    path.write_bytes(make_content())
    with pytest.raises(InputError, match=rf"invalid\.json.*{message}"):
        build_task(path)


@pytest.mark.parametrize(
    "text", ["2023/05/13 (Sat) 09:00", "2023-05-13T11:00+02:00", "13/05/2023 9:00", "May 13, 2023 9am", "1683968400"]
)
def test_date_formats_parse_to_same_datetime(text):
    assert parse_date(text) == datetime(2023, 5, 13, 9)


def test_hub_alias_downloads_official_file(longmemeval, monkeypatch):
    download_calls = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda *names, **options: (
            download_calls.append((*names, options["repo_type"], options["revision"])) or longmemeval
        ),
    )
    assert len(build_task("s").corpus.entries) == 8
    assert download_calls == [(corpus.HUB_REPOSITORY, "longmemeval_s_cleaned.json", "dataset", corpus.HUB_REVISION)]


def test_limit_sample_is_stratified_seeded_and_nested(longmemeval):
    def select_entries(limit, seed=0):
        return {episode.entry for episode in build_task(longmemeval).select(Scope(limit=limit, seed=seed)).episodes}

    assert set(Counter(entry.question_type for entry in select_entries(4)).values()) == {1}
    assert select_entries(3) < select_entries(4) < select_entries(6)
    assert select_entries(4) == select_entries(4) != select_entries(4, seed=1)


@fixture_reuse_settings
@given(st.integers(100, 6000), st.integers(1, 6000), st.integers(0, 9), st.sampled_from(["spread", "early", "late"]))
def test_compiled_histories_are_nested_sorted_and_within_length(
    longmemeval, short_length, extra_length, seed, placement
):
    episodes = (
        build_task(longmemeval, f",evidence={placement}")
        .select(Scope((short_length, short_length + extra_length), limit=2, seed=seed))
        .episodes
    )
    assert len(episodes) == 4
    for short_episode, long_episode in zip(episodes[::2], episodes[1::2], strict=True):
        history, (*sessions, checkpoint) = (
            [session_ref for session_ref, _ in long_episode.build_history()],
            long_episode.events(),
        )
        remaining_sessions = iter(session_ref[:3] for session_ref in history)
        assert all(session_ref[:3] in remaining_sessions for session_ref, _ in short_episode.build_history())
        evidence = [session_ref for session_ref in long_episode.entry.get_sorted_sessions() if session_ref.is_evidence]
        assert [session_ref for session_ref in history if session_ref.id.startswith("answer_")] == evidence
        assert [session_ref.date for session_ref in history] == sorted(session_ref.date for session_ref in history)
        assert history[-1].date <= long_episode.entry.date
        assert placement != "early" or history[: len(evidence)] == evidence
        assert placement != "late" or history[-len(evidence) :] == evidence
        assert checkpoint.history_tokens == sum(WorldTokenizer().count(render(session)) for session in sessions)
        assert long_episode.length - 120 < checkpoint.history_tokens <= long_episode.length
        haystack_indices = {session_ref.spool_index for session_ref in long_episode.entry.haystack}
        distinct_indices = {session_ref.spool_index for session_ref in history}
        assert len(distinct_indices) == len(history) or haystack_indices <= distinct_indices


def test_reply_limit_defaults_to_the_shared_limit_and_is_part_of_the_key(longmemeval):
    (ask,) = collect_events(longmemeval)[0][-1].asks
    assert ask.question.max_tokens == DEFAULT_REPLY_TOKENS
    assert build_task(longmemeval).key != build_task(longmemeval, ",answer_tokens=256").key


def test_infeasible_lengths_are_reported(longmemeval):
    task = build_task(longmemeval)
    selection = task.select(Scope((50, 2048)))
    assert Counter(episode.length for episode in selection.episodes) == {50: 4, 2048: 4}
    assert "4 of 8 questions are left out at every length" in selection.notes[0]
    with pytest.raises(InputError, match="16 is too short for the evidence"):
        task.select(Scope((16,)))
    with pytest.raises(InputError, match="too little filler for a length of 1m"):
        task.select(Scope((1024, 1 << 20)))


def test_question_with_missing_evidence_is_excluded(tmp_path):
    records = make_longmemeval_records()
    for name in ("haystack_sessions", "haystack_dates", "haystack_session_ids"):
        records[1][name].pop()
    selection = build_task(write_json(tmp_path / "trimmed.json", records)).select(Scope())
    assert (len(selection.episodes), "such as q1, lack their evidence" in selection.notes[0]) == (7, True)


def test_evidence_seen_matches_evidence_age_without_reader(run_sweep, longmemeval):
    rows = run_sweep(
        task=f"longmemeval:{longmemeval}", strategy=["truncate,window=1k", "rag"], model="none", lengths="1k,8k"
    )
    assert {row["status"] for row in rows} == {"unjudged"}
    for row in rows:
        expected = row["strategy"] == "rag" or (row["evidence_age"] or 0) <= 1024
        assert row["evidence_seen"] == (None if row["unanswerable"] else expected)


def test_exported_histories_reproduce_prompts(run_cli, run_sweep, longmemeval, tmp_path):
    sweep_options = {"strategy": "full", "model": PROMPT_HASH_MODEL}
    compiled_rows = run_sweep(
        out=tmp_path / "run", task=f"longmemeval:{longmemeval}", lengths="1k,6k", seed=3, **sweep_options
    )
    assert run_cli("export", "run", "--format", "histories")[0] == 2
    assert run_cli("export", "run", "--format", "histories", "--length", "6k", "--out", "6k.json")[0] == 0
    columns = ("question_id", "response", "history_tokens", "evidence_age")
    exported_rows = run_sweep(task=f"longmemeval:{tmp_path / '6k.json'}", **sweep_options)
    assert [[row[column] for column in columns] for row in exported_rows] == [
        [row[column] for column in columns] for row in compiled_rows[1::2]
    ]


def test_reference_data_yields_sorted_histories_of_expected_length(reference_data):
    task = build_task(reference_data / "longmemeval" / "longmemeval_s_dev.json.gz")
    assert len(task.corpus.entries) == 250
    for episode in [*task.select(Scope(limit=12)).episodes, *task.select(Scope((16384, 1 << 19), limit=3)).episodes]:
        *sessions, checkpoint = episode.events()
        assert isinstance(checkpoint, Checkpoint)
        assert [session.date for session in sessions] == sorted(session.date for session in sessions)
        assert checkpoint.history_tokens == sum(WorldTokenizer().count(render(session)) for session in sessions)
        assert checkpoint.history_tokens == pytest.approx(episode.length or 110_000, rel=0.15)
