"""No secret reaches the store, the report, an export or the terminal."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import memspan
from memspan.files import download_hub_file
from memspan.redaction import contains_secret, redact_secrets
from memspan.store import RunReader
from memspan.store.writing import RunWriter
from tests.scripted import PERFECT_MODEL, PerfectBackbone

SECRET = "Zq81xw7Hn0pL44vTb9Kc"
SECRET_SPECS = [
    *(
        f"openai:m,{name}={SECRET},window=4k"
        for name in ("api_key", "apikey", "API-KEY", "key", "x-api-key", "token", "hf_token", "password", "auth")
    ),
    f"openai:m,authorization=Bearer {SECRET}",
    f"openai:m,api_key = [{SECRET}]",
    f"openai:m,api_key_env={SECRET}",
    f"openai:m,api_key_env=sk-{SECRET}",
    f"openai:sk-proj-{SECRET}",
    f"openai:m,base_url=http://me:{SECRET}@127.0.0.1/v1",
    f"openai:m,base_url=http://me:a/b,{SECRET}@127.0.0.1/v1",
    f"openai:m,base_url=http://{SECRET}@127.0.0.1/v1",
    f"openai:m,base_url=me:{SECRET}@127.0.0.1/v1",
    f"openai:m,base_url=http://127.0.0.1/v1?sig={SECRET}",
    f"openai:m,base_url=http://127.0.0.1/v1#{SECRET}",
    f"summarise,writer=[openai:m,base_url=http://127.0.0.1/v1#{SECRET}],budget=1k",
]
SETTINGS = {"task": "needle", "strategy": "none", "model": PERFECT_MODEL, "lengths": "256", "streams": 1, "out": "run"}
RUN_ARGUMENTS = ["run", *(f"--{key}={value}" for key, value in SETTINGS.items() if key != "model")]


def find_leaks(directory):
    return [path.name for path in directory.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("spec", SECRET_SPECS)
def test_redaction_removes_the_secret_and_is_idempotent(spec):
    redacted_spec = redact_secrets(spec)
    assert (SECRET in redacted_spec, redact_secrets(redacted_spec)) == (False, redacted_spec)
    assert redacted_spec.count("[") == redacted_spec.count("]")


@pytest.mark.parametrize(
    "text",
    [
        "openai:m,base_url=http://127.0.0.1:8000/v1,api_key_env=MY_PROXY_API_KEY_2,tokenizer=hf:org/name@main",
        "openai:claude-3-5-sonnet@20240620,base_url=http://[::1]:8000/v1",
        "openai:@cf/meta/llama-3-8b,api_key_env=my_key",
        "my:Memory,key=question,sort_key=session_date,stop_token=</s>,max_tokens=4096",
        "history:sk-learn-notes/is it #2?.jsonl",
        "runs/ollama",
        "write kind[:target][,key=value...]; give several specs",
    ],
)
def test_ordinary_text_contains_no_secret(text, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "ollama")
    assert not contains_secret(text)


@pytest.mark.parametrize(
    "line",
    [
        *(f"model = '{spec}'" for spec in SECRET_SPECS),
        f"ray_address = 'me:{SECRET}@127.0.0.1:6379'",
        f"judge = 'openai:m,apikey={SECRET}'",
        f"out = 'runs/password={SECRET}'",
        f"seed = 'token={SECRET}'",
        f"api_key = '{SECRET}'",
        f"api_key = {SECRET}",
    ],
)
def test_sweep_file_with_a_secret_is_refused_even_if_overridden(line, run_cli, tmp_path):
    group = f"[[group]]\nmodel = '{PERFECT_MODEL}'\ntask = 'needle'\nstrategy = 'none'"
    (tmp_path / "sweep.toml").write_text(f"{line}\n{group}")
    status, stdout, stderr = run_cli("run", "sweep.toml")
    assert (status, SECRET in stdout + stderr, len(list(tmp_path.iterdir()))) == (2, False, 1)


def test_a_setting_that_every_group_replaces_is_not_stored(run_sweep, tmp_path):
    run_sweep(**SETTINGS | {"out": tmp_path, "model": f"openai:{SECRET}"}, group=[{"model": PERFECT_MODEL}])
    assert find_leaks(tmp_path) == []


@pytest.mark.parametrize(
    "arguments",
    [
        ("export", "run", "--model", f"openai:m,base_url=http://me:{SECRET}@127.0.0.1"),
        ("export", "run", "--model", SECRET),
        ("export", "run", "--judge", SECRET),
        ("export", "run", f"openai:m,api_key={SECRET}"),
        ("export", "run", "--length", f"sk-{SECRET}"),
        ("judge", "run", "--workers", f"key={SECRET}"),
        ("list", f"password={SECRET}"),
    ],
)
def test_error_messages_quote_no_secret_argument(arguments, run_cli, run_sweep):
    run_sweep(**SETTINGS)
    status, stdout, stderr = run_cli(*arguments)
    assert (status, SECRET in stdout + stderr) == (2, False)


class LeakingBackbone(PerfectBackbone):
    api_key_env: str = "VENDOR_API_KEY"
    route: str = "error"

    def prepare(self):
        if self.route == "prepare":
            raise ValueError(f"rejected {os.environ[self.api_key_env]}")

    def make_reply(self, prompt):
        if self.route == "reply":
            return f"you sent {os.environ[self.api_key_env]}"
        raise ValueError(f"{'x' * 285} {os.environ[self.api_key_env]}")  # the key spans the 300-character limit


@pytest.mark.parametrize(
    ("variable", "route"), [("VENDOR_API_KEY", "error"), ("VENDOR", "reply"), ("VENDOR_API_KEY", "prepare")]
)
def test_a_plug_in_cannot_leak_a_key_variable(variable, route, run_cli, monkeypatch, tmp_path):
    monkeypatch.setenv(variable, SECRET)
    monkeypatch.setattr("memspan.cli.run.write_report", lambda _: None)  # a report reads only the store
    model = f"{__name__}:LeakingBackbone,api_key_env={variable},route={route}"
    output = "".join([*run_cli(*RUN_ARGUMENTS, "--model", model)[1:], *run_cli("export", "run")[1:]])
    assert (SECRET[:10] in output, "REDACTED" in output, find_leaks(tmp_path)) == (False, True, [])


def test_secrets_in_a_format_1_run_are_redacted_when_read_and_erased_when_migrated(run_cli, tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "store/format-1-sweep", tmp_path / "run")
    expected_scores = [row["score"] for row in memspan.load(directory).rows()]
    with closing(sqlite3.connect(directory / "run.sqlite")) as connection, connection:
        connection.execute("UPDATE invocations SET config = ?", (json.dumps({"model": SECRET_SPECS}),))
        connection.execute("UPDATE answers SET error = ?", (f"cannot reach http://127.0.0.1/v1#{SECRET}",))
        connection.execute(
            """UPDATE parts SET label = 'openai:m,base_url=http://127.0.0.1/v1#' || :secret || id,
            detail = json_set(detail, '$.options.hf_token', :secret) WHERE role = 'model'""",
            {"secret": SECRET},
        )

    def read_store():
        with RunReader(directory) as store:
            return (
                store.get_invocations(),
                [(part.label, part.detail) for part in store.get_parts()],
                list(store.rows()),
            )

    contents = read_store()
    assert (SECRET in repr(contents), find_leaks(directory)) == (False, ["run.sqlite"])
    assert [row["score"] for row in contents[-1]] == expected_scores
    assert run_cli("export", "run", "--model", contents[-1][0]["model"])[0] == 0
    with RunWriter(directory):
        pass
    assert (read_store(), find_leaks(directory)) == (contents, [])


def test_a_hub_request_has_no_telemetry_and_a_timeout_that_poll_accepts(monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "TELEMETRY" not in name})
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    request_settings = []

    def record_settings(*_, **__):
        request_settings.append((constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_ETAG_TIMEOUT * 1000 < 2**31))
        return "config.json"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", record_settings)
    download_hub_file("owner/model", "config.json")
    assert request_settings == [(True, True)]
