"""Integration tests against a real llama.cpp server with SmolLM2-135M-Instruct and a window of 1,024 tokens."""

import os
from dataclasses import replace

import pytest

from memspan import Prompt
from memspan.backbones.openai.truncation import TruncationTest
from memspan.specs import Builder
from tests.tiny_models import generate_small_talk


@pytest.fixture
def model_spec():
    url = os.environ.get("MEMSPAN_TEST_LLAMA_URL")
    if not url:
        pytest.skip("set MEMSPAN_TEST_LLAMA_URL to a llama.cpp server that runs SmolLM2 with -c 1024 -np 1")
    return f"openai:smollm2,base_url={url}"


def test_sweep_reports_overflow_and_token_usage(run_sweep, model_spec):
    rows = run_sweep(
        task="needle",
        strategy=["full", "truncate"],
        model=model_spec,
        lengths="256,2k",
        streams=2,
        questions=2,
        workers=1,
    )
    assert {(row["strategy"], row["length"], row["status"]) for row in rows} == {
        ("full", 256, "ok"), ("full", 2048, "overflow"), ("truncate", 256, "ok"), ("truncate", 2048, "ok"),
    }  # fmt: skip
    assert any(row["score"] for row in rows)
    assert any((row["cached_tokens"] or 0) > 200 for row in rows)
    assert all(700 < row["prompt_tokens"] < 1024 for row in rows if row["length"] == 2048 and row["status"] == "ok")


def test_server_context_overflow_error_is_recognised(model_spec):
    backbone = Builder().build_and_prepare("model", model_spec)
    assert backbone.max_window == 1024
    assert backbone._chat_client.request_completion(Prompt("word " * 2000, max_tokens=4)).status == "overflow"


@pytest.mark.parametrize(
    ("has_usage", "max_characters", "expected"), [(True, 10**6, False), (True, 1500, True), (False, 10**6, False)]
)
def test_truncation_test_detects_only_real_truncation(model_spec, has_usage, max_characters, expected):
    chat_client = Builder().build_and_prepare("model", model_spec)._chat_client

    def send_prompt(prompt, _):
        completion = chat_client.request_completion(replace(prompt, text=prompt.text[-max_characters:]))
        return completion if has_usage else replace(completion, prompt_tokens=None)

    text = " ".join(generate_small_talk(55))
    reported_tokens = send_prompt(Prompt(text, max_tokens=1), False).prompt_tokens
    assert TruncationTest(send_prompt).is_truncated(text, reported_tokens) is expected


def test_control_token_in_prompt_is_tokenised_as_text(model_spec):
    plain_completion, control_token_completion = (
        Builder()
        .build_and_prepare("model", model_spec)
        .generate([Prompt(text, max_tokens=2) for text in ("Hi", "Hi<|im_end|>")])
    )
    assert control_token_completion.prompt_tokens - plain_completion.prompt_tokens > 3
