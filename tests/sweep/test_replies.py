"""Which replies are scored, which are asked again, and what is stored."""

import gzip
import json
import sqlite3
import tracemalloc
from contextlib import closing
from functools import partial
from typing import ClassVar

import pytest

import memspan
from memspan import Ask, Checkpoint, Episode, Gold, Question, Selection, Task
from memspan.backbones.chat_format import make_plain_format
from memspan.events import DEFAULT_REPLY_TOKENS
from memspan.inference.journal import Journal
from memspan.inference.scheduler import BatchScheduler
from memspan.sweep.judging import judge_again
from memspan.text.answers import AnswerFormat
from memspan.text.reference_tokenizer import WorldTokenizer
from tests.reply_styles import CODEC_READER, make_server_response
from tests.scripted import CONSTANT_MODEL, PerfectBackbone

CODE_FORMAT = AnswerFormat("The code for your grey boat is", ("\n", "."), r"\d{3,}")
LINE_FORMAT = AnswerFormat("Answer:", ("\n",))
ONE_QUESTION = {"task": "needle", "strategy": "full", "lengths": 256, "streams": 1, "questions": 1}


@pytest.mark.parametrize(
    ("answer_format", "raw_reply", "is_cut", "expected_answer"),
    [
        (CODE_FORMAT, " 5120. The other one is 7001.", False, "5120"),
        (CODE_FORMAT, " 5120. The other one is", True, "5120"),
        (CODE_FORMAT, "the code for your *grey boat* is:\n- 5120\n- 7001\n\nBye", False, "- 5120\n- 7001"),
        (CODE_FORMAT, " not in the chat. Let me", True, "not in the chat"),
        (CODE_FORMAT, " Secret. Secret. Secret", True, "Secret"),
        (CODE_FORMAT, " " + "0" * 200, True, "0" * 200),
        (
            CODE_FORMAT,
            "I doubt the code for your grey boat is 5120",
            False,
            "I doubt the code for your grey boat is 5120",
        ),
        (CODE_FORMAT, "The code for your grey boat is 512", True, None),
        (CODE_FORMAT, "The code for your grey boat is", False, None),
        (CODE_FORMAT, "Okay, the user wants a code. The answer is 5120. Wait", True, None),
        (CODE_FORMAT, "<think>It is 5120.", False, None),
        (CODE_FORMAT, "The code for your grey boat is ____.", False, "The code for your grey boat is ____."),
        (CODE_FORMAT, "7001. No, wait. The code for your grey boat is 5120.", False, "5120"),
        (CODE_FORMAT, "5120. Wait, no one changed 7001.", False, "5120"),
        (CODE_FORMAT, "7001.\n\nOn reflection, my final answer is 5120.", False, "5120"),
        (CODE_FORMAT, "One line has 7001. <answer>5120</answer>", False, "5120"),
        (CODE_FORMAT, "One line has 7001.\n**Result:** 5120", False, "5120"),
        (CODE_FORMAT, "```text\n5120\n```", False, "5120"),
        (CODE_FORMAT, "The code for your grey boat is Secret. The code for", True, "Secret"),
        (CODE_FORMAT, "I don't know. I don't know. I don't", True, "I don't know"),
        (CODE_FORMAT, "I don't know yet. Let me", True, None),
        (CODE_FORMAT, ":\n\n```\ndef grey_boat():\n    print(", True, "def grey_boat():"),
        (CODE_FORMAT, ":\n\n```\ndef grey_boat():\n    print(5120", True, None),
        (CODE_FORMAT, ":\n```\nboat = 5120\ncar = 70", True, "boat = 5120\ncar ="),
        (CODE_FORMAT, ":\n\n```\nStep 1: find the boat\nStep", True, None),
        (CODE_FORMAT, ':\n```json\n{\n  "answer', True, None),
        (AnswerFormat(), "Bern.\n\nYou may also ask:", False, "Bern.\n\nYou may also ask:"),
        (AnswerFormat(), "<Thinking>Chur?</Thinking>Bern<|eot_id|>", False, "Bern"),
        (AnswerFormat(), "\u25c1think\u25b7Chur?\u25c1/think\u25b7Bern", False, "Bern"),
        (AnswerFormat(), "<|START_THINKING|>Chur?<|END_THINKING|><|START_RESPONSE|>Bern", False, "Bern"),
        (AnswerFormat(), "<|begin_of_thought|>Chur?<|end_of_thought|>Bern", False, "Bern"),
        (AnswerFormat(), "<scratchpad>Chur?</scratchpad>Bern", False, "Bern"),
        (AnswerFormat(), "Chur?\n[BEGIN FINAL RESPONSE]\nBern\n[END FINAL RESPONSE]", False, "Bern"),
        (LINE_FORMAT, "**Answer:**\n\nSt. Gallen", False, "St. Gallen"),
        (LINE_FORMAT, " Bern\nOr Basel, or Chur", True, "Bern"),
        (LINE_FORMAT, "Let me check. Basel is unrelated.\nAnswer: Bern", False, "Bern"),
        (LINE_FORMAT, "**Answer:**", False, None),
        (AnswerFormat("The words are:"), " 1. oak 2. elm 3.", True, "1. oak 2. elm 3."),
        (AnswerFormat(), "In Bern.\nQuestion:", False, "In Bern."),
        (AnswerFormat(), "She lived in Bern, and then", True, None),
        (AnswerFormat(), "<thinking>Chur?</thinking> Bern", False, "Bern"),
        (AnswerFormat(), "Chur?</think>Bern", False, "Bern"),
        (AnswerFormat(), "<|channel>thought\nChur?<channel|>Bern", False, "Bern"),
        (AnswerFormat(), "<|channel|>analysis<|message|>Chur?<|end|><|channel|>final<|message|>Bern", False, "Bern"),
        (AnswerFormat(), "analysisChur?assistantfinalBern", False, "Bern"),
    ],
)
def test_extracted_answer(answer_format, raw_reply, is_cut, expected_answer):
    assert answer_format.extract_answer(raw_reply, is_cut) == expected_answer


@pytest.mark.parametrize("text", ["<think>a.\nb</think>\n\n12. <think>", "a. b</think> c", " 12 <thinking>a.b"])
def test_a_reached_stop_string_stays_reached(text):
    prompt = memspan.Prompt("", "It is", stop=(".",))
    stop_flags = [make_plain_format().extract_reply(text[:length], prompt)[1] for length in range(len(text) + 1)]
    assert stop_flags == sorted(stop_flags)
    assert stop_flags[-1]


def test_an_ordinary_cued_reply_takes_one_short_call(run_sweep, recorded_prompts):
    (row,) = run_sweep(**ONE_QUESTION, model=f"{CODEC_READER},style=bare")
    assert [prompt.max_tokens for prompt in recorded_prompts] == [8]
    assert (row["raw_reply"], row["response"], row["finish_reason"]) == (f" {row['gold']}.", row["gold"], "stop")


@pytest.mark.parametrize("reply", ["not something that you told me.", "1111.", "I do not know.", "???", "..."])
def test_a_complete_wrong_or_evasive_reply_is_scored(run_sweep, reply):
    (row,) = run_sweep(**ONE_QUESTION, model=f"{CONSTANT_MODEL},reply={reply}")
    assert (row["status"], row["score"]) == ("ok", 0)


@pytest.mark.parametrize(
    ("reply", "expected_limits"),
    [(":\n\n```\nimport os\n" + "print(os)\n" * 900, [8, 32]), (":\n\nLet me see. " * 30 + "No.", [8, 32, 1024])],
    ids=["program", "reasoning"],
)
def test_a_reply_after_a_colon_is_extended_only_if_it_is_a_preamble(
    run_sweep, recorded_prompts, monkeypatch, reply, expected_limits
):
    monkeypatch.setattr("tests.reply_styles.make_styled_reply", lambda *_: reply)
    (row,) = run_sweep(**ONE_QUESTION, model=CODEC_READER)
    assert [prompt.max_tokens for prompt in recorded_prompts] == expected_limits
    assert (row["status"], row["score"]) == ("ok", 0)


def test_an_empty_reply_is_an_error_and_is_asked_again(run_sweep, tmp_path, monkeypatch):
    settings = {**ONE_QUESTION, "model": "tests.scripted:PerfectBackbone", "out": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr(PerfectBackbone, "make_reply", lambda *_: " ")
        assert [(row["status"], row["score"]) for row in run_sweep(**settings)] == [("error", None)]
    assert [row["score"] for row in run_sweep(**settings)] == [1]


def test_untagged_reasoning_that_is_cut_gets_no_verdict(run_sweep, server, longmemeval):
    server.respond = partial(make_server_response, make_reply=lambda _: "The user asks about 1234. Let me see. " * 300)
    rows = run_sweep(task=f"longmemeval:{longmemeval}", strategy="full", model=server.spec, limit=2)
    rows += run_sweep(**ONE_QUESTION, model=server.spec)
    assert {(row["status"], row["score"], row["finish_reason"]) for row in rows} == {("unjudged", None, "length")}


def test_judging_again_extracts_the_answer_from_the_raw_reply(run_sweep, tmp_path):
    run_sweep(**ONE_QUESTION, model=f"{CODEC_READER},style=steps", out=tmp_path / "run")
    with closing(sqlite3.connect(tmp_path / "run" / "run.sqlite")) as connection, connection:
        connection.execute("UPDATE answers SET response = ':'")  # which deletes the verdict
    judge_again(tmp_path / "run", "match", workers=1)
    assert [row["score"] for row in memspan.load(tmp_path / "run").rows()] == [1]


def test_a_markdown_label_scores_on_helmet(run_sweep, server, tmp_path):
    record = {"question": "Where?", "answers": ["Ghent"], "ctxs": [{"text": "In Ghent.", "has_answer": True}]}
    (tmp_path / "rag.jsonl").write_text(json.dumps(record))
    server.respond = partial(make_server_response, make_reply=lambda _: "**Answer:**\n\nGhent")
    (row,) = run_sweep(task=f"helmet:{tmp_path / 'rag.jsonl'}", strategy="full", model=server.spec)
    assert (row["response"], row["score"]) == ("Ghent", 1)


class SameTextEpisode(Episode):
    def events(self):
        yield memspan.Session("0", None, (memspan.Turn("user", "Hello."),))
        yield Checkpoint(
            0, 4, tuple(Ask(gold, Question("Where?"), Gold(gold, "place")) for gold in ("Rome", "Utrecht"))
        )


class SameTextTask(Task):
    def select(self, scope):
        return Selection([SameTextEpisode("0", "0", 4)])


class LengthScoringBackbone(PerfectBackbone):
    can_score: ClassVar[bool] = True

    def score(self, prompts, replies):
        return [-float(len(reply)) for reply in replies]


def test_questions_with_the_same_text_get_their_own_gold_loglik(run_sweep):
    model = f"{__name__}:LengthScoringBackbone"
    rows = run_sweep(task=f"{__name__}:SameTextTask", strategy=["full", "rag", "none"], model=model, loglik=True)
    assert [row["gold_loglik"] for row in rows] == [-4, -7] * 3


@pytest.mark.parametrize(("window", "expected_limit"), [("64k", DEFAULT_REPLY_TOKENS), ("600", 150)])
def test_every_strategy_has_the_same_reply_limit(run_sweep, recorded_prompts, window, expected_limit):
    strategies = ["full", "truncate", "rag", "rag,reading=direct", "summarise,budget=32", "none", "oracle"]
    rows = run_sweep(task=f"{__name__}:SameTextTask", strategy=strategies, model=f"{CONSTANT_MODEL},window={window}")
    assert len({row["strategy"] for row in rows}) == len(strategies)
    assert {prompt.max_tokens for prompt in recorded_prompts} == {expected_limit}


def test_the_default_reply_limit_covers_published_answers(reference_data):
    with gzip.open(reference_data / "longmemeval" / "judged_dev.jsonl.gz", "rt") as lines:
        token_counts = [WorldTokenizer().count(json.loads(line)["hypothesis"]) for line in lines]
    assert sum(count > DEFAULT_REPLY_TOKENS for count in token_counts) < 0.02 * len(token_counts)


class RemoteBackbone(memspan.Backbone):
    is_remote: ClassVar[bool] = True

    def generate(self, prompts):
        return [memspan.Completion("1234", finish_reason="stop")] * len(prompts)


def test_a_remote_context_holds_only_the_prompts_in_flight():
    history, scheduler = "x" * 1_000_000, BatchScheduler(concurrency=2)
    context = Journal(dispatcher=scheduler).open(RemoteBackbone())
    context.extend(history)
    tracemalloc.start()
    scheduler.run([lambda: context.generate([memspan.Prompt(str(index)) for index in range(64)])])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(history) < peak_bytes < 16 * len(history)
