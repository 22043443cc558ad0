import gzip
import json
from math import log2

import pytest

import memspan
from memspan.backbones.base import Backbone, Completion
from memspan.episodes import Gold, Scope
from memspan.errors import InputError
from memspan.judges.rules import score_ranking
from memspan.specs import Builder

REPLIES = {
    "who wrote it": "Surely it was THE Brontës!",
    "where is it": "In Leeds",
    "key-7": "value-7",
    "key-8": "value-9",
    "red-fox": "111 and 333",
    "best tea": "[ID: 12] > [ID: 11] > [ID: 99] > [ID: 13]",
}


class ScriptedBackbone(Backbone):
    def generate(self, prompts):
        questions = [prompt.text.rpartition("Question: ")[2] for prompt in prompts]
        return [
            Completion(next((reply for key, reply in REPLIES.items() if key in question), "")) for question in questions
        ]


def make_rag_row(question="who wrote it", answers=("Anne", "the Brontës"), evidence_index=0, **extra_fields):
    texts = ["The Brontës wrote it.", "Hills are high.", "Rivers are wet."]
    passages = [
        {"title": f"T{index}", "text": text, "has_answer": index == evidence_index} for index, text in enumerate(texts)
    ]
    return {"question": question, "answers": answers, "ctxs": passages, **extra_fields}


def make_rerank_row(query="best tea", labels=(3, 1, 2, 0), qid="q1"):
    passages = [
        {"id": str(11 + index), "text": f"Tea number {index}.", "label": label} for index, label in enumerate(labels)
    ]
    return {"qid": qid, "query": query, "ctxs": passages}


def make_key_value_row(key_index=7):
    context = json.dumps({f"key-{index}": f"value-{index}" for index in range(100)})
    demos = [[f"key-{index}", f"value-{index}"] for index in (7, 1, 2, 3)]
    return {
        "context": context,
        "question": f"key-{key_index}",
        "answer": f"value-{key_index}",
        "demos": demos,
        "num_kvs": 100,
    }


def make_needle_row():
    context = "\n".join(f"One of the special magic numbers for red-fox is: {value}." for value in (111, 222, 333, 444))
    return {"context": context, "query": "red-fox", "answer": [111, 222, 333, 444], "type_needle_v": "numbers"}


def write_rows(tmp_path, *rows, name="rows.jsonl"):
    path = tmp_path / name
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_task(path, options="", strategy="full", model="tests.benchmark.test_helmet:ScriptedBackbone"):
    arguments = {"strategy": strategy, "model": model, "keep_prompts": True, "out": path.with_suffix(".run")}
    rows = memspan.run(task=f"helmet:{path}{options}", progress=False, **arguments).rows()
    return sorted(rows, key=lambda row: (row["strategy"], row["episode"]))


def load_asks(path, options="", **scope):
    episodes = Builder().build_and_prepare("task", f"helmet:{path}{options}").select(Scope(**scope)).episodes
    return [list(episode.events())[-1].asks[0] for episode in episodes]


def test_scores_match_manual_calculation_for_each_format(tmp_path):
    incorrect_row = make_rag_row("where is it", ["Haworth"])
    path = write_rows(
        tmp_path,
        make_rag_row(),
        incorrect_row,
        make_key_value_row(7),
        make_key_value_row(8),
        make_needle_row(),
        make_rerank_row(),
    )
    # The reply ranks grades 1, 3, an unknown id and 2; the ideal order is 3, 2, 1.
    ndcg = (1 + 3 / log2(3) + 0 + 2 / log2(5)) / (3 + 2 / log2(3) + 1 / 2)
    assert [(row["question_type"], row["score"]) for row in run_task(path)] == [
        ("rag", 1),
        ("rag", 0),
        ("json-kv", 1),
        ("json-kv", 0),
        ("niah", 0.5),
        ("rerank", pytest.approx(ndcg)),
    ]
    assert [ask.question.max_tokens for ask in load_asks(path)] == [20, 20, 100, 100, 50, 200]


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("2 > 1", 1),
        ("Ranking: ID2 > ID1", 1),
        ("ID 2 > ID 1", 1),
        ("Of these 1 is poor. [2]>[1]", 1),
        ("2 > 2 > 1", 1),
        ("1 > 2", (1 + 2 / log2(3)) / (2 + 1 / log2(3))),
        (" > ".join(map(str, range(20, 30))) + " > 2", 0),
        ("no idea", 0),
    ],
)
def test_ranking_rule_parses_common_reply_formats(reply, score):
    assert score_ranking(Gold("", "rerank", "ranking", ("1", "2"), grades=(1, 2)), reply) == pytest.approx(score)


def test_ruler_families_are_detected_from_row_fields(tmp_path):
    path = write_rows(
        tmp_path,
        {"context": "VAR AB = 55\nVAR CD = VAR AB", "query": "55", "num_v": 2, "answer": ["AB", "CD"], "example": "EX"},
        {"context": "1. fig 2. yam 3. fig", "query": "", "outputs": ["fig"]},
        {"context": "abc ... abc xyz", "outputs": ["abc"]},
        {"context": "Document 1:\nFigs are sweet.", "question": "What is sweet?", "outputs": ["figs", "fig"]},
    )
    asks = load_asks(path)
    assert [(ask.gold.question_type, ask.gold.rule) for ask in asks] == [
        ("vt", "contains-all"),
        ("cwe", "contains-all"),
        ("fwe", "contains-all"),
        ("qa", "normalised-any"),
    ]
    assert asks[0].quotes == ("VAR AB = 55", "VAR CD = VAR AB")
    assert "EX" in asks[0].question.examples


def test_prompts_do_not_depend_on_relevance_labels(tmp_path):
    demos = write_rows(tmp_path, make_rag_row("a demo"), make_rerank_row("a demo", qid="d"), name="demos.jsonl")
    strategies = ["full", "truncate,window=20", "rag,k=2", "summarise", "none"]
    original_path = write_rows(tmp_path, make_rag_row(), make_rerank_row())
    relabelled_path = write_rows(
        tmp_path, make_rag_row(evidence_index=2), make_rerank_row(labels=(0, 0, 1, 3)), name="flipped.jsonl"
    )
    original_prompts, relabelled_prompts = (
        [row["prompt"] for row in run_task(path, f",demos={demos}", strategies)]
        for path in (original_path, relabelled_path)
    )
    assert original_prompts == relabelled_prompts
    assert len(original_prompts) == 10
    assert all("Question: a demo" in prompt and "The task for the documents" in prompt for prompt in original_prompts)


def test_evidence_seen_is_computed_without_a_model(tmp_path):
    path = write_rows(
        tmp_path,
        make_rag_row(evidence_index=0),
        make_rag_row(evidence_index=2),
        make_key_value_row(7),
        make_key_value_row(99),
    )
    rows = run_task(path, strategy=["oracle", "truncate,window=20"], model="none")
    assert [row["evidence_seen"] for row in rows] == [True] * 4 + [False, True, False, True]
    assert rows[0]["stream"] == rows[1]["stream"] != rows[2]["stream"]
    assert "Hills" not in rows[0]["prompt"]


def test_demos_are_distinct_and_exclude_the_target_question(tmp_path):
    path = write_rows(
        tmp_path, *[make_rag_row(f"query {index}", evidence_index=depth) for index in range(4) for depth in range(2)]
    )
    asks = load_asks(path, f",demos={path},shots=3")
    for ask in asks:
        demo_counts = [ask.question.examples.count(f"Question: query {index}\nAnswer: Anne") for index in range(4)]
        assert demo_counts == [int(ask.question.text != f"query {index}") for index in range(4)]
    assert asks[0].question == asks[1].question
    assert asks != load_asks(path, f",demos={path},shots=3", seed=1)
    assert load_asks(path, f",demos={path}")[0].question.examples.count("Question:") == 2
    assert "Question:" not in load_asks(path, f",demos={path},shots=0")[0].question.examples


def test_demos_exclude_rows_with_the_target_question_id(tmp_path):
    demos = write_rows(
        tmp_path, make_rerank_row("finest tea"), make_rerank_row("best coffee", qid="q2"), name="demos.jsonl"
    )
    (ask,) = load_asks(write_rows(tmp_path, make_rerank_row()), f",demos={demos}")
    assert "Question: best coffee\nRanking: 11 > 13 > 12 > 14" in ask.question.examples
    assert "finest tea" not in ask.question.examples


def test_key_value_rows_use_their_demos_field(tmp_path):
    (ask,) = load_asks(write_rows(tmp_path, make_key_value_row(7)))
    assert ask.question.examples.endswith("Question: key-1\nValue: value-1\n\nQuestion: key-2\nValue: value-2\n\n")
    assert "value-7" not in ask.question.examples


def test_templates_reproduce_the_prompt_text(tmp_path):
    chain_row = {"context": "VAR AB = 55", "query": "55", "num_v": 1, "answer": ["AB"], "example": "EX"}
    path = write_rows(tmp_path, make_rerank_row(), make_key_value_row(), chain_row)
    templates = Builder().build_and_prepare("task", f"helmet:{path}").render_templates()
    rerank_ask, key_value_ask, chain_ask = load_asks(path)
    assert rerank_ask.quotes[0] == templates["id_prefix"].format(id=11) + "Tea number 0."
    assert templates["rerank.instructions"].endswith(rerank_ask.question.examples)
    assert rerank_ask.question.cue == templates["rerank.cue"]
    demo = templates["key_value_demo"].format(key="key-2", cue=templates["json-kv.cue"], value="value-2")
    assert key_value_ask.question.examples.endswith(demo)
    assert chain_ask.question.examples == templates["vt.instructions"].format(example="EX")
    assert chain_ask.question.text == templates["vt.question"].format(query=55)
    assert chain_ask.question.cue == templates["vt.cue"].format(count_prefix="1 ", query=55)


def test_task_key_depends_only_on_parsed_content(tmp_path):
    def get_key(path, options=""):
        return Builder().build_and_prepare("task", f"helmet:{path}{options}").key

    original_path, gzip_path = write_rows(tmp_path, make_rag_row()), tmp_path / "saved as.json.gz"
    gzip_path.write_bytes(gzip.compress(json.dumps({"data": [make_rag_row(extra=1)]}, indent=2).encode("utf-8-sig")))
    assert (
        get_key(original_path)
        == get_key(gzip_path)
        != get_key(write_rows(tmp_path, make_rag_row(evidence_index=1), name="other.jsonl"))
    )
    first_path, second_path = (write_rows(tmp_path, make_rag_row(name), name=name) for name in ("one", "two"))
    assert get_key(original_path, f",demos={first_path}") != get_key(original_path, f",demos={second_path}")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (make_rag_row(answers=[]), "", "answers: expected at least one non-blank answer"),
        (make_rag_row() | {"ctxs": [{"title": "T"}]}, "", r"ctxs\.0\.text is missing"),
        (make_rerank_row(labels=["high"]), "", r"ctxs\.0\.label"),
        (
            make_rerank_row() | {"ctxs": [{"id": 1, "text": "", "label": label} for label in (0, 1)]},
            "",
            "the passage id 1 is",
        ),
        ({"context": "Some text.", "answer": "x"}, "", "query is missing"),
        ({"input": "x", "outputs": ["x"]}, "", "it has neither.*use ruler:PATH"),
        (make_rag_row(), ",shots=2", "shots=2 needs a file"),
        (make_rag_row(), ",demos={path}", ".*too few rag demonstrations"),
        (make_key_value_row(), ",shots=4", "shots=4 is too many"),
        (make_key_value_row(), ",demos={path}", "demos= is for RAG"),
    ],
)
def test_validation_errors_include_the_record_number(tmp_path, row, options, message):
    path = write_rows(tmp_path, row)
    with pytest.raises(InputError, match=f"rows.jsonl, record 1: {message}"):
        load_asks(path, options.format(path=path))
