import gzip
import json
import pickle
import re
import unicodedata
from pathlib import Path

import pytest

import memspan
from memspan.backbones.base import Backbone, Completion
from memspan.episodes import Checkpoint, Scope
from memspan.errors import InputError
from memspan.events import Session
from memspan.specs import Builder

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/history.jsonl"
CHAT_MESSAGES = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "My code is 1111."},
    {"role": "assistant", "content": "Noted."},
    {"role": "user", "content": "Zoë\u2028says 你好."},
    {"role": "assistant", "content": "Hello."},
]


class LastCodeBackbone(Backbone):
    def generate(self, prompts):
        return [
            Completion(["I don't know.", *re.findall(r"code (?:is|to) (\d+)", prompt.text)][-1]) for prompt in prompts
        ]


def make_session(text, **extra_fields):
    return {"messages": [{"role": "user", "content": text}], **extra_fields}


def make_question(name="q", **extra_fields):
    return {"id": name, "question": "What is my code?", "answer": 1111, **extra_fields}


def write_records(tmp_path, *records, name="history.jsonl"):
    path = tmp_path / name
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def build_task(path, options=""):
    return Builder().build_and_prepare("task", f"history:{path}{options}")


def load_events(path, options="", **scope):
    return [
        event for episode in build_task(path, options).select(Scope(**scope)).episodes for event in episode.events()
    ]


def summarise_events(path, options="", **scope):
    """Return each session's text, and each checkpoint's question ids."""
    return [
        "|".join(turn.text for turn in event.turns) if isinstance(event, Session) else [ask.id for ask in event.asks]
        for event in load_events(path, options, **scope)
    ]


def run_task(tmp_path, path, strategy="full", model="tests.benchmark.test_history:LastCodeBackbone", **arguments):
    out = tmp_path / "run"
    return memspan.run(
        task=f"history:{path}", strategy=strategy, model=model, out=out, progress=False, **arguments
    ).rows()


def test_example_questions_are_answered_at_their_positions(tmp_path):
    rows = {row["question_id"]: row for row in run_task(tmp_path, EXAMPLE_PATH)}
    scores = {name: row["score"] for name, row in rows.items()}
    assert scores == {"code-in-march": 1, "code-in-june": 1, "plot": 0, "sown": 0, "dog": 0}
    assert {row["length"] for row in rows.values()} == {0}
    assert rows["code-in-march"]["history_tokens"] < rows["code-in-june"]["history_tokens"]


def test_evidence_seen_is_true_only_within_the_window(tmp_path):
    rows = run_task(tmp_path, EXAMPLE_PATH, ["truncate,window=150", "oracle"], "none")
    answerable_rows = [row for row in rows if row["question_id"] != "dog"]
    truncation_outcomes = {
        (row["evidence_seen"], row["evidence_age"] <= 150) for row in answerable_rows if row["strategy"] != "oracle"
    }
    assert truncation_outcomes == {(True, True), (False, False)}
    assert [row["evidence_seen"] for row in answerable_rows if row["strategy"] == "oracle"] == [True] * 4
    assert {row["evidence_seen"] for row in rows if row["question_id"] == "dog"} == {None}


def test_example_checksum_matches_the_released_version():
    # Computed with memspan 0.2.0. A different checksum would invalidate stored results.
    expected_checksum = "449144c03c951d0c6901466ffff670a4012cccc121c58e189c8376f6e7efaa4b"
    assert build_task(EXAMPLE_PATH).fingerprint() == {"sha256": expected_checksum}


def test_histories_are_isolated_and_any_accepted_answer_scores(tmp_path):
    records = [make_session("My code is 1111.", history="a"), make_session("Hello.", history="b")]
    path = write_records(
        tmp_path, *records, make_question(history="a", answer=[2222, 1111]), make_question(history="b")
    )
    assert {row["episode"]: row["score"] for row in run_task(tmp_path, path)} == {"a": 1, "b": 0}


def test_chat_log_formats_load_without_conversion(tmp_path):
    questions = f",questions={write_records(tmp_path, make_question(quotes='code is 1111'), name='questions.jsonl')}"
    exchanges = ["Be kind.|My code is 1111.|Noted.", "Zoë\u2028says 你好.|Hello.", ["q"]]
    assert summarise_events(write_records(tmp_path, *CHAT_MESSAGES), questions) == exchanges
    assert summarise_events(write_records(tmp_path, CHAT_MESSAGES, name="array.json"), questions) == exchanges
    lines = write_records(
        tmp_path, {"messages": CHAT_MESSAGES[:3]}, {"messages": CHAT_MESSAGES[3:]}, name="lines.jsonl"
    )
    assert summarise_events(lines, questions) == exchanges
    session_id_path = write_records(
        tmp_path, *[message | {"session_id": 1} for message in CHAT_MESSAGES], name="named.jsonl"
    )
    assert summarise_events(session_id_path, questions) == ["|".join(exchanges[:2]), ["q"]]


def test_long_session_is_split_between_exchanges(tmp_path):
    exchange = [{"role": "user", "content": "x" * 3000}, {"role": "assistant", "content": "y" * 3000}]
    sessions = load_events(write_records(tmp_path, {"messages": exchange * 7}, make_question()))[:-1]
    assert [len(session.turns) for session in sessions] == [6, 6, 2]


def test_quote_is_mapped_across_passage_boundaries(tmp_path):
    sentences = [f"Clause {index} binds the tenant." for index in range(100)]
    quote = " ".join(sentences[15:30])
    path = write_records(tmp_path, {"title": "Lease", "text": " ".join(sentences)}, make_question(quotes=[quote]))
    *sessions, checkpoint = load_events(path)
    (ask,) = checkpoint.asks
    assert " ".join(session.turns[0].text.removeprefix("(Lease) ") for session in sessions) == " ".join(sentences)
    assert " ".join(ask.quotes) == quote
    assert ask.evidence == tuple(sessions[:2])


def test_templates_reproduce_the_document_text(tmp_path):
    path = write_records(tmp_path, {"title": "Lease", "text": "No pets."}, make_question())
    templates = build_task(path).render_templates()
    (turn,) = load_events(path)[0].turns
    assert turn.role == templates["document_role"]
    assert turn.text == templates["heading"].format(title="Lease") + "No pets."


def test_sessions_and_questions_are_ordered_by_date(tmp_path):
    path = write_records(
        tmp_path,
        make_session("c", date="2024-03-01"),
        make_session("a", date="2024-01-01 10:00", id="first"),
        make_session("undated"),
        make_session("b1", date="2024-02-01 12:00"),
        make_question("same-day", date="2024-02-01"),
        make_session("b2", date="2024-02-01 12:00"),
        make_question("end"),
        make_question("dated", date="2024-01-15"),
        make_question("named", after="first"),
    )
    assert summarise_events(path) == ["a", ["named"], "undated", ["dated"], "b1", ["same-day"], "b2", "c", ["end"]]


def test_format_variants_have_equal_events_and_keys(tmp_path):
    early_session, late_session = (
        make_session("Zoë\u2028said 1111", id="1", date="2024-01-02 03:04"),
        make_session("Later", date="2024-02-01"),
    )
    clean_path = write_records(tmp_path, early_session, late_session, make_question("7", evidence=["1"], answer="1111"))
    uppercase_session = {"messages": [{"role": "USER", "content": [{"type": "text", "text": "Zoë\u2028said 1111"}]}]}
    variant_records = [
        late_session | {"date": "2024/02/01 (Thu) 00:00", "mood": "fine", "question": None},
        uppercase_session | {"id": 1, "timestamp": "2024-01-02T04:04:00+01:00"},
        make_question(7, evidence=1, quotes=None, date=""),
    ]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in variant_records).encode("utf-8-sig")
    for index, payload in enumerate([lines, gzip.compress(lines), json.dumps(variant_records, indent=1).encode()]):
        (path := tmp_path / f"my log, {index}.json").write_bytes(payload)
        assert load_events(path) == load_events(clean_path)
        assert build_task(path).key == build_task(clean_path).key
    assert (
        build_task(
            write_records(tmp_path, early_session, late_session, make_question("7", evidence="1", answer=2), name="b")
        ).key
        != build_task(clean_path).key
    )


def test_strategy_inputs_do_not_depend_on_ids_or_types(tmp_path):
    def get_strategy_inputs(name):
        path = write_records(
            tmp_path, make_session("Hi", id=name), make_question(name, type=name, evidence=name), name=name
        )
        session, checkpoint = load_events(path)
        return session, checkpoint.asks[0].question

    assert get_strategy_inputs("one") == get_strategy_inputs("two")


@pytest.fixture
def long_history(tmp_path):
    sessions = [
        make_session(f"Note {index}: " + "the tide came in again. " * 3, id=index) for index in range(20)
    ]  # about 24 tokens each
    questions = [
        make_question("early", evidence=0),
        make_question("late", evidence=7),
        make_question("stale", evidence=0, after=5),
    ]
    return write_records(tmp_path, *sessions, *questions, make_question("unknown"))


def test_length_checkpoints_include_only_eligible_questions(long_history):
    scope = {"lengths": (100, 300, 10_000)}
    checkpoints = [event for event in load_events(long_history, **scope) if isinstance(event, Checkpoint)]
    assert [(checkpoint.length, [ask.id for ask in checkpoint.asks]) for checkpoint in checkpoints] == [
        (100, ["early", "stale"]),
        (300, ["early", "late"]),
    ]
    assert all(checkpoint.length - 30 < checkpoint.history_tokens <= checkpoint.length for checkpoint in checkpoints)
    notes = " ".join(build_task(long_history).select(Scope(**scope)).notes)
    assert "1 of 1 histories end before" in notes
    assert "1 of 4 questions are omitted" in notes


def test_extended_sweep_adds_only_new_rows(tmp_path, long_history):
    initial_rows = run_task(tmp_path, long_history, lengths="100")
    extended_rows = run_task(tmp_path, long_history, lengths="100,300")
    assert (len(initial_rows), len(extended_rows)) == (2, 4)
    assert [row for row in extended_rows if row["length"] == 100] == initial_rows


@pytest.mark.parametrize(
    ("scope", "message"),
    [
        ({"lengths": (10_000,)}, "too short for --lengths"),
        ({"lengths": (4,)}, "no question"),
        ({"facts": (4,)}, "facts"),
    ],
)
def test_invalid_scope_raises_input_error(long_history, scope, message):
    with pytest.raises(InputError, match=message):
        load_events(long_history, **scope)


def test_limit_and_questions_options_sample_the_questions(tmp_path):
    path = write_records(
        tmp_path,
        make_session("a"),
        *map(make_question, range(10)),
        make_session("b"),
        *map(make_question, range(10, 20)),
    )

    def sample_ids(**scope):
        return [name for event in summarise_events(path, **scope) if isinstance(event, list) for name in event]

    assert len(sample_ids(limit=5)) == 5
    assert set(sample_ids(limit=5)) < set(sample_ids(limit=8)) != set(sample_ids(limit=8, seed=1))
    assert [int(name) < 10 for name in sample_ids(questions=2)] == [True, True, False, False]


def test_episode_pickles_without_history_text():
    (episode,) = build_task(EXAMPLE_PATH).select(Scope()).episodes
    payload = pickle.dumps(episode)
    assert b"pear tree" not in payload
    assert list(pickle.loads(payload).events()) == list(episode.events())
    assert hash(pickle.loads(payload)) == hash(episode)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([make_question(), make_question()], "record 3: duplicate question id 'q'"),
        ([make_question(answer=None)], "record 2: answer is missing"),
        ([make_question(evidence="b")], "record 2: evidence: 'b' is not the id"),
        ([make_session("x", id="a"), make_question(evidence="a")], "record 3: evidence: 'a' is the id of 2 sessions"),
        ([make_question(evidence="b"), make_session("x", id="b")], "record 2: its evidence 'b' comes after"),
        ([make_question(quotes="bye")], "record 2: the quote 'bye' is not in the history"),
        ([make_question(quotes="bye"), make_session("bye")], "record 2: the quote 'bye' comes after"),
        ([make_question(after="b")], "record 2: after: 'b' is not the id"),
        ([make_question(history="b")], "record 2: history.jsonl has no history 'b'"),
        ([make_session("x", date="01/02/2024")], "record 2: date: .* is ambiguous"),
        ([{"role": "user"}], "record 2: content is missing"),
        ([{"speaker": "me"}], "record 2: it has none of the fields"),
        ([make_session("x", questions=[make_question()])], "record 2: questions is a list"),
        ([], "contains no questions.*questions=PATH"),
    ],
)
def test_validation_errors_include_the_record_number(tmp_path, records, message):
    with pytest.raises(InputError, match=f"history.jsonl.* {message}"):
        build_task(write_records(tmp_path, make_session("Hi", id="a"), *records))


def test_nfd_text_matches_nfc_quotes(run_sweep, tmp_path):
    def get_recall_results(form):
        text = unicodedata.normalize(form, "Zoë lives in São Paulo.")
        records = [{"role": "user", "content": text}, {"question": "Where?", "answer": "x", "quotes": "São Paulo"}]
        (tmp_path / "log.json").write_text(json.dumps(records))
        (tmp_path / "filler.txt").write_text(text, encoding="utf-8")
        tasks = [f"history:{tmp_path / 'log.json'}", f"needle,filler={tmp_path / 'filler.txt'}"]
        rows = run_sweep(task=tasks, strategy="truncate,window=99", model="none", streams=1, questions=1)
        return [(row["recalled"], row["evidence_seen"]) for row in rows]

    assert get_recall_results("NFD") == get_recall_results("NFC")
