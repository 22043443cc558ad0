"""The display names of tasks, strategies and models."""

import pytest

from memspan.plots import Report
from memspan.plots.names import build_short_names
from tests.plots.stores import make_answer, make_part, write_store


@pytest.mark.parametrize(
    ("role", "labels", "expected_names"),
    [
        (
            "strategy",
            ["rag,retriever=bm25,k=5", "rag,retriever=bm25,k=10", "full"],
            ["rag k=5", "rag k=10", "full"],
        ),
        (
            "strategy",
            ["summarise", "summarise,writer=[hf:a/b,dtype=x]"],
            ["summarise", "summarise writer=b"],
        ),
        (
            "model",
            ["rwkv:/long/path/x.pth", "twin:rwkv", "openai:m,base_url=http://h/v1"],
            ["x", "twin:rwkv", "m"],
        ),
        (
            "model",
            ["hf:a/SmolLM2-135M-Instruct", "hf:a/SmolLM2-135M"],
            ["SmolLM2-135M-Instruct", "SmolLM2-135M"],
        ),
        ("model", ["hf:one/x", "hf:two/x"], ["x #1", "x #2"]),
        ("task", ["history:my data, v2/a.json", "history:my data, v2/b, c.json"], ["history:a", "history:b, c"]),
        (
            "strategy",
            ["summarise,writer=extractive,recent=64", "kv-cache,policy=h2o"],
            ["summarise writer=extractive", "kv-cache h2o"],
        ),
        ("strategy", ["my [own label", "rag"], ["my [own label", "rag"]),
        (
            "task",
            ["needle,every=32,filler=[self-talk:hf:org/Tiny-LM-135M-Instruct-v2,goal=plan a long walk]"],
            ["needle every=32 filler=self-talk:Tiny-LM-135M"],
        ),
        (
            "task",
            ["kv,filler=[self-talk:[openai:m,base_url=http://h/v1],goal=" + goal + "]" for goal in ("cook", "sail")],
            ["kv filler=self-talk:m (goal=cook)", "kv filler=self-talk:m (goal=sail)"],
        ),
        (
            "task",
            ["agent-loop,probe=[needle,every=64],thought_tokens=48"],
            ["agent-loop probe=needle thought_tokens=48"],
        ),
        (
            "strategy",
            ["combine,first=[summarise,writer=[openai:big,price_in=1],budget=128],second=[rag,k=3]"],
            ["combine summarise (writer=big) + rag"],
        ),
        ("strategy", ["truncate,window=1024", "truncate,window=1500"], ["truncate window=1k", "truncate window=1500"]),
        ("strategy", ["rag,budget=4096,k=1", "rag,budget=4k,k=2"], ["rag k=1", "rag k=2"]),
        (
            "model",
            ["openai:m,base_url=http://u:p@a/v1", "openai:m,base_url=http://b"],
            ["m base_url=a", "m base_url=b"],
        ),
        ("task", ["needle", "needle #2"], ["needle #1", "needle #2"]),
    ],
)
def test_short_names_include_only_differing_options(role, labels, expected_names):
    assert list(build_short_names([make_part(role, label) for label in labels]).values()) == expected_names


def test_short_names_include_settings_when_specs_are_equal():
    parts = [make_part("task", "needle", key=str(seed), seed=seed) for seed in (0, 7)]
    assert list(build_short_names(parts).values()) == ["needle seed=0", "needle seed=7"]


def test_short_names_include_overridden_defaults():
    parts = [make_part("strategy", "rag", options={"k": 5}), make_part("strategy", "rag,k=1", options={"k": 1})]
    assert list(build_short_names(parts).values()) == ["rag k=5", "rag k=1"]


def test_short_names_use_spec_of_nested_component():
    parts = [
        make_part("strategy", "rag", key=spec, options={"retriever": {"spec": spec}}) for spec in ("bm25", "hybrid")
    ]
    assert list(build_short_names(parts).values()) == ["rag bm25", "rag hybrid"]


def test_default_is_omitted_where_an_explicit_option_distinguishes_the_spec():
    parts = [
        make_part("strategy", "rag,reading=direct", options={"reading": "direct", "note_tokens": 256}),
        make_part("strategy", "rag,note_tokens=16", options={"reading": "con", "note_tokens": 16}),
    ]
    assert list(build_short_names(parts).values()) == ["rag direct", "rag note_tokens=16"]


def test_labels_replace_names_and_a_shared_label_gets_the_differing_options(tmp_path):
    strategies = [make_part("strategy", f"truncate,keep=oldest,window={size}", name="Recent") for size in (512, 2048)]
    strategies.append(make_part("strategy", "summarise,writer=extractive", name="Digest"))
    task, model = make_part("task", "pets,ask=age", name="Ages"), make_part("model", "hf:a/b", name="Small")
    report = Report([write_store(tmp_path, {strategy: [make_answer(1)] for strategy in strategies}, task, model)])
    names = ["Recent window=512", "Recent window=2k", "Digest"]
    assert report.tables()["comparison"][["task", "arm"]].values.tolist() == [
        ["Ages", f"{name} · Small"] for name in names
    ]
    assert [label.get_text() for label in report.figures()["accuracy_by_length"].axes[0].get_yticklabels()] == names
