"""`--dry-run` gives upper bounds on what a server is sent."""

import pytest

from memspan.sweep.config import Sweep
from memspan.sweep.dry_run import estimate_costs
from memspan.sweep.plan import make_plan
from tests.fake_server import make_completion


def estimate_totals(**settings):
    """Returns the calls, input tokens and output tokens."""
    *_, total_row = estimate_costs(make_plan(Sweep(**settings)))
    return [int(cell.replace(",", "")) for cell in total_row[3:6]]


@pytest.mark.parametrize("characters_per_token", [3.6, 4.4])
def test_totals_bound_a_summary_whose_prompts_overflow(server, run_sweep, characters_per_token):
    input_token_counts = []

    def respond_at_full_length(body):
        input_token_counts.append(round(len(body["messages"][0]["content"]) / characters_per_token))
        reply = f"{len(input_token_counts)} " + "The user owns a red boat. " * (body["max_tokens"] // 7)
        return 200, make_completion(reply, input_token_counts[-1])

    server.respond = respond_at_full_length
    settings = {"task": "needle", "lengths": "12k", "streams": 1, "questions": 1}
    settings |= {"strategy": "summarise,budget=512,recent=1800", "model": f"{server.spec},window=2k"}
    call_count, input_tokens, output_tokens = estimate_totals(**settings)
    assert server.requests == []
    assert {row["status"] for row in run_sweep(**settings)} == {"ok"}
    assert any(
        token_count + request["max_tokens"] > 2048
        for token_count, request in zip(input_token_counts, server.requests, strict=True)
    )
    assert len(server.requests) <= call_count
    assert sum(input_token_counts) <= input_tokens
    assert sum(request["max_tokens"] for request in server.requests) <= output_tokens


@pytest.mark.parametrize(("model_name", "expected_tokens"), [("fake", 1024), ("gpt-5-mini", 1024 + 4096)])
def test_output_tokens_include_the_reasoning_allowance(server, model_name, expected_tokens):
    model = f"openai:{model_name},base_url={server.url},listed=false"
    totals = estimate_totals(task="needle", strategy="none", lengths=256, streams=1, questions=1, model=model)
    assert (totals[0], totals[2]) == (1, expected_tokens)
