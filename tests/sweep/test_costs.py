"""An answer's tokens, money and working bytes depend only on what it reads."""

import sqlite3
from contextlib import closing

import pytest

import memspan
from memspan import Prompt
from memspan.events import Footprint
from memspan.memory_strategies.text_memory import TextMemory
from memspan.specs import REQUIRED, option
from tests.fake_server import answer_correctly, make_completion
from tests.scripted import PERFECT_MODEL

COST_COLUMNS = ("read_tokens", "write_tokens", "working_bytes", "memory_bytes", "cost_usd", "write_cost_usd")
SWEEP = {"task": "needle", "streams": 2}


class QueryRewriter(TextMemory):
    """Makes a call whose size depends on the question."""

    def write(self, session):
        pass

    def recall(self, question):
        self.reader.journal.generate(self.reader.backbone, [Prompt(question.text * len(question.text))])
        return []

    def footprint(self):
        return Footprint()


def index_costs(rows):
    assert {row["status"] for row in rows} <= {"ok", "unjudged"}
    return {
        (row["strategy"], row["stream"], row["length"], row["question_id"]): [row[name] for name in COST_COLUMNS]
        for row in rows
    }


@pytest.mark.parametrize("model", ["twin:attention", "tiny_llama"])
def test_identical_prompts_have_equal_working_bytes_and_tokens(run_sweep, request, model):
    model = model if ":" in model else f"hf:{request.getfixturevalue(model)},window=8k"
    rows = run_sweep(**SWEEP, strategy=["full", "truncate,window=512"], model=model, lengths="256,512", questions=5)
    full_rows, truncate_rows = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    for full_row, truncate_row in zip(full_rows, truncate_rows, strict=True):
        assert full_row["prompt_tokens"] == truncate_row["prompt_tokens"]
        assert full_row["working_bytes"] == truncate_row["working_bytes"] > 0
        if model.startswith("twin"):  # the untrained model is asked twice, and then reads a window twice
            totals = {row["write_tokens"] + row["read_tokens"] for row in (full_row, truncate_row)}
            assert totals == {full_row["prompt_tokens"] + full_row["output_tokens"]}


@pytest.mark.parametrize(
    ("model", "strategies"),
    [
        ("twin:attention", ["full", "truncate,window=256", "rag,reading=direct", "oracle", "none"]),
        ("twin:rwkv", ["recurrent"]),
        (
            f"{PERFECT_MODEL},window=8k",
            ["rag", "rag,reading=con-separate,time_aware=true", "summarise,budget=64", f"{__name__}:QueryRewriter"],
        ),
    ],
)
def test_costs_depend_on_neither_batching_nor_resuming(run_sweep, tmp_path, model, strategies):
    settings = {**SWEEP, "strategy": strategies, "model": model}
    expected_costs = index_costs(run_sweep(**settings, lengths="256,512", questions=6))
    run_sweep(**settings, out=tmp_path / "widened", lengths=512, questions=1, workers=1)
    actual_costs = index_costs(run_sweep(**settings, out=tmp_path / "widened", lengths="256,512", questions=6))
    assert actual_costs == expected_costs


def test_money_is_the_servers_usage_at_the_given_prices(run_sweep, server):
    model = f"{server.spec},price_in=2,price_out=10"
    (row,) = run_sweep(task="needle", strategy="summarise,budget=64", model=model, lengths=1024, streams=1, questions=1)
    usages = [answer_correctly(request)[1]["usage"] for request in server.reader_requests]
    *write_prices, read_price = [
        (2 * usage["prompt_tokens"] + 10 * usage["completion_tokens"]) / 1e6 for usage in usages
    ]
    assert write_prices
    assert (row["write_cost_usd"], row["cost_usd"]) == pytest.approx((sum(write_prices), read_price))
    assert row["working_bytes"] is None


def test_money_is_null_without_prices_or_usage(run_sweep, server):
    settings = {"task": "needle", "strategy": "none", "lengths": 256, "streams": 1, "questions": 1}
    assert run_sweep(**settings, model=server.spec)[0]["cost_usd"] is None
    server.respond = lambda body: (200, make_completion("1234"))
    assert run_sweep(**settings, model=f"{server.spec},price_in=2")[0]["cost_usd"] is None


def test_a_servers_working_bytes_come_from_the_named_config(run_sweep, server, tiny_llama):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(tiny_llama)
    bytes_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    model = f"{server.spec},config={tiny_llama},tokenizer=world"
    rows = run_sweep(**SWEEP, strategy="full", model=model, lengths=512, questions=1)
    assert [row["working_bytes"] for row in rows] == [row["history_tokens"] * bytes_per_token for row in rows]


def test_a_new_price_replaces_the_stored_money_without_a_call(run_sweep, server, tmp_path):
    settings = {"task": "needle", "lengths": 256, "streams": 2, "out": tmp_path / "run"}
    rows = run_sweep(**settings, model=f"{server.spec},price_in=1", strategy=["full", "none"])
    request_count, expected = len(server.requests), [10 * row["cost_usd"] for row in rows]
    rows = run_sweep(**settings, model=f"{server.spec},price_in=10", strategy="full")
    assert {row["strategy"] for row in rows if row["cost_usd"] is None} == {"none"}
    rows = memspan.run(tmp_path / "run", progress=False).rows()
    assert ([row["cost_usd"] for row in rows], len(server.requests)) == (pytest.approx(expected), request_count)


def test_one_model_cannot_have_two_prices(run_sweep):
    with pytest.raises(memspan.InputError, match="two prices"):
        run_sweep(task="needle", strategy="full", model=["none,price_in=1", "none,price_in=2"])


def test_a_dry_run_prices_the_prompts_of_no_reader(run_cli, run_sweep):
    settings = {"task": "needle", "strategy": "full", "model": "none,price_in=1000", "lengths": 256}
    expected = sum(row["cost_usd"] for row in run_sweep(**settings))
    _, stdout, _ = run_cli("run", *(f"--{key}={value}" for key, value in settings.items()), "--dry-run")
    assert float(stdout.split()[-1]) == pytest.approx(expected, abs=1e-4)


def test_an_unchanged_price_keeps_the_money_of_a_store_without_recorded_prices(run_sweep, tmp_path):
    settings = {"task": "needle", "lengths": 256, "model": "none,price_in=1", "out": tmp_path}
    expected = [row["cost_usd"] for row in run_sweep(**settings, strategy=["full", "none"])]
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as database, database:
        database.execute("UPDATE parts SET detail = json_remove(detail, '$.prices')")
    assert [row["cost_usd"] for row in run_sweep(**settings, strategy="full")] == expected
    assert all(expected)


class ProxyBackbone(memspan.Backbone):
    inner: memspan.Backbone = option(REQUIRED, "the model that answers", names="model")

    def generate(self, prompts):
        return self.inner.generate(prompts)


def test_a_model_that_wraps_a_priced_one_resumes_without_answering_again(run_sweep, server, tmp_path, monkeypatch):
    model = f"tests.sweep.test_costs:ProxyBackbone,inner=[{server.spec},price_in=1]"
    settings = {"task": "needle", "strategy": "full", "lengths": 256, "streams": 1, "model": model, "out": tmp_path}
    rows = run_sweep(**settings)
    assert {row["status"] for row in rows} == {"ok"}
    monkeypatch.setattr("memspan.sweep.driver.make_row", lambda *_: pytest.fail("a stored answer was computed again"))
    assert run_sweep(**settings) == rows
