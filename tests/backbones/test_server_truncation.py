"""Servers that truncate prompts are detected, and no other server or model is accused."""

import os
import random
import re

import pytest

from memspan import Prompt
from memspan.inference.dispatch import Dispatcher
from memspan.specs import Builder
from tests.fake_server import is_reader_request, make_completion
from tests.scripted import PerfectBackbone
from tests.tiny_models import generate_small_talk

CHARACTERS_PER_TOKEN = 4.4
LIMIT = 9000  # characters, which is about 2,045 tokens
SETTINGS = {"task": "needle", "strategy": "full", "lengths": "1k,3k,6k", "streams": 2, "questions": 2}
TRUNCATORS = {
    "start": lambda text: text[-LIMIT:],
    "end": lambda text: text[:LIMIT],
    "middle": lambda text: text[: LIMIT // 2] + text[-LIMIT // 2 :],
    "to half the limit": lambda text: text[:20] + text[-LIMIT // 2 :],
}


def count_tokens(text):
    return round(len(text) / CHARACTERS_PER_TOKEN) + 11


def answer_perfectly(text):
    return PerfectBackbone().make_reply(Prompt(text))


def make_responder(truncate=str, report_usage=count_tokens, answer=answer_perfectly):
    def respond(body):
        text = body["messages"][0]["content"]
        text = truncate(text) if len(text) > LIMIT else text
        return 200, make_completion(answer(text), report_usage(text))

    return respond


def make_prompt(character_count):
    return Prompt(" ".join(generate_small_talk(character_count // 30))[:character_count])


@pytest.mark.parametrize("report_usage", [count_tokens, lambda _: None, lambda _: 7], ids=["usage", "none", "constant"])
@pytest.mark.parametrize("truncator_name", TRUNCATORS)
def test_only_truncated_rows_are_unscored(server, run_sweep, truncator_name, report_usage):
    server.respond = make_responder(TRUNCATORS[truncator_name], report_usage)
    rows = run_sweep(**SETTINGS, model=server.spec)
    assert {(row["length"], row["status"], row["score"]) for row in rows} == {
        (1024, "ok", 1), (3072, "error", None), (6144, "error", None),
    }  # fmt: skip
    assert all("truncated" in row["error"] for row in rows if row["error"])


@pytest.mark.parametrize("truncator_name", ["start", "to half the limit"])
@pytest.mark.parametrize("seed", range(2))
def test_verdict_is_exact_near_the_limit_in_any_order(server, truncator_name, seed):
    server.respond = make_responder(TRUNCATORS[truncator_name])
    lengths = [3000, 4520, 4530, 6000, 8000, 8800, 9000, 9150, 9500, 11_000, 20_000]
    random.Random(seed).shuffle(lengths)
    completions = (
        Builder().build_and_prepare("model", f"{server.spec},window=4k").generate(list(map(make_prompt, lengths)))
    )
    assert [completion.status for completion in completions] == [
        "ok" if length <= LIMIT else "error" for length in lengths
    ]


def test_complete_prompts_pass_at_logarithmic_cost_even_at_powers_of_two(server):
    server.respond = make_responder()
    backbone = Builder().build_and_prepare("model", server.spec)
    lengths = [round((token_count - 11) * CHARACTERS_PER_TOKEN) for token_count in range(1792, 4200, 64)]
    completions = backbone.generate(list(map(make_prompt, lengths)))
    assert {completion.status for completion in completions} == {"ok"}
    assert {2048, 4096} <= {completion.prompt_tokens for completion in completions}
    test_texts = [request["messages"][0]["content"] for request in server.requests if not is_reader_request(request)]
    assert len(test_texts) <= 9
    assert backbone.collect_overhead_tokens() == sum(count_tokens(text) + 3 for text in test_texts)
    assert backbone.collect_overhead_tokens() == 0


def answer_unreliably(seed):
    generator = random.Random(seed)
    return lambda text: answer_perfectly(text) if generator.random() < 1.1 - len(text) / 12_000 else "1111"


@pytest.mark.parametrize(
    ("report_usage", "answer"),
    [
        (count_tokens, lambda text: answer_perfectly(text[-2000:])),
        (lambda _: None, lambda _: "I like trains."),
        *((lambda _: None, answer_unreliably(seed)) for seed in range(4)),
    ],
)
def test_forgetful_model_is_scored(server, report_usage, answer):
    server.respond = make_responder(report_usage=report_usage, answer=answer)
    completions = Builder().build_and_prepare("model", server.spec).generate(list(map(make_prompt, (4000, 14_000))))
    assert [completion.status for completion in completions] == ["ok", "ok"]


@pytest.mark.parametrize("report_usage", [count_tokens, lambda _: None])
def test_server_that_rejects_a_longer_test_prompt_passes(server, report_usage):
    respond = make_responder(report_usage=report_usage)
    overflow_response = (400, {"error": {"message": "prompt is too long"}})
    server.respond = lambda body: overflow_response if len(body["messages"][0]["content"]) > LIMIT else respond(body)
    completions = Builder().build_and_prepare("model", server.spec).generate(list(map(make_prompt, (8800, 8990, 9100))))
    assert [completion.status for completion in completions] == ["ok", "ok", "overflow"]


def test_reply_is_unscored_while_the_test_requests_fail(server):
    backbone, respond = Builder().build_and_prepare("model", f"{server.spec},retries=0"), make_responder()
    server.respond = lambda body: respond(body) if is_reader_request(body) else (500, {"error": "down"})
    assert "the truncation test failed" in backbone.generate([make_prompt(4000)])[0].error
    server.respond = respond
    assert backbone.generate([make_prompt(4000)])[0].status == "ok"


def test_server_with_a_tokenizer_needs_no_test_request(server):
    server.routes["/tokenize"] = lambda body: {"tokens": re.findall(r".{1,5}", body["prompt"], re.DOTALL)}
    server.respond = make_responder(TRUNCATORS["start"], lambda text: len(text) // 5 + 9)
    completions = Builder().build_and_prepare("model", server.spec).generate(list(map(make_prompt, (8000, 12_000))))
    assert ([completion.status for completion in completions], len(server.requests)) == (["ok", "error"], 2)


def test_repeated_sweep_sends_no_test_request(server, run_sweep, tmp_path):
    settings = SETTINGS | {"model": server.spec, "out": tmp_path / "run"}
    rows = run_sweep(**settings)
    assert len(server.requests) > len(rows)
    server.requests = []
    assert (run_sweep(**settings), server.requests) == (rows, [])


def test_token_budget_counts_test_requests(server):
    server.respond, dispatcher = make_responder(), Dispatcher()
    list(dispatcher.generate(Builder().build_and_prepare("model", server.spec), [make_prompt(4000)]))
    texts = [request["messages"][0]["content"] for request in server.requests]
    assert (len(texts), dispatcher.tokens_used) == (4, sum(count_tokens(text) + 3 for text in texts))


@pytest.mark.parametrize(("truncate", "expected_status"), [(str, "ok"), (TRUNCATORS["end"], "error")])
def test_usage_that_omits_cached_tokens_is_no_evidence_of_truncation(server, truncate, expected_status):
    cached_texts = [""]

    def count_uncached_tokens(text):
        prefix_length = max(len(os.path.commonprefix([text, cached_text])) for cached_text in cached_texts)
        cached_texts.append(text)
        return count_tokens(text[prefix_length:]) + 1

    server.respond = make_responder(truncate, count_uncached_tokens)
    prompts = list(map(make_prompt, [5000, 5400, 8000, 16_000]))
    completions = Builder().build_and_prepare("model", server.spec).generate(prompts)
    assert [completion.status for completion in completions] == ["ok", "ok", "ok", expected_status]
