import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import memspan
from memspan.backbones.base import Backbone, Completion
from memspan.benchmark.datasets.passages import MAX_PASSAGE_CHARACTERS, iter_passage_spans
from memspan.episodes import Checkpoint, Scope
from memspan.errors import InputError
from memspan.specs import Builder
from memspan.text.reference_tokenizer import WorldTokenizer
from memspan.text.transcript import render

SOLVER_SPEC = "tests.benchmark.test_ruler:SolverBackbone"
SAMPLE_NAMES = ["niah_single_1", "niah_multikey_2", "vt"]
FILLER_TEXT = " ".join(f"Lorry {index} went up the hill." for index in range(60))


class SolverBackbone(Backbone):
    """Solves needles and chains from the prompt alone."""

    def generate(self, prompts):
        return [Completion(self._solve_prompt(prompt.text) or "unknown") for prompt in prompts]

    def _solve_prompt(self, text):
        question = text.rpartition("Question: ")[2]
        if not (value_match := re.search(r"value (\d+)", question)):
            return " ".join(value for key, value in re.findall(r"for (\S+) is: (\d+)", text) if key in question)
        chain = [value_match[1]]
        for variable in chain:
            chain += re.findall(rf"VAR (\w+) = (?:VAR )?{variable}\b", text)
        return " ".join(chain[1:])


class ConstantBackbone(Backbone):
    def generate(self, prompts):
        return [Completion("APPLES and pears") for _ in prompts]


def write_records(tmp_path, *records):
    path = tmp_path / "ruler.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def replay_episodes(path, options="", **scope):
    """Return a (sessions, checkpoint) pair for each record."""
    episodes = Builder().build_and_prepare("task", f"ruler:{path}{options}").select(Scope(**scope)).episodes
    return [(events[:-1], events[-1]) for episode in episodes for events in [list(episode.events())]]


def run_task(tmp_path, path, strategy, model):
    return memspan.run(
        task=f"ruler:{path}", strategy=strategy, model=model, out=tmp_path / "run", progress=False
    ).rows()


def make_needle_record(
    haystack=f"{FILLER_TEXT} One of the special magic numbers for red-fox is: 1234567. {FILLER_TEXT}",
):
    return {
        "input": "A special magic number is hidden within the following text. I will ask afterwards.\n"
        f"{haystack}\nWhat is the special magic number for red-fox?",
        "answer_prefix": " The special magic number for red-fox is",
        "outputs": ["1234567"],
    }


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_samples_score_one_with_full_and_oracle_and_zero_with_none(reference_data, tmp_path, name):
    rows = run_task(tmp_path, reference_data / f"ruler/{name}.jsonl", ["full", "oracle", "none"], SOLVER_SPEC)
    assert len(rows) == 30
    assert {(row["strategy"], row["score"], row["evidence_seen"]) for row in rows} == {
        ("full", 1, True),
        ("oracle", 1, True),
        ("none", 0, False),
    }


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_parsing_preserves_all_sample_text(reference_data, name):
    path = reference_data / f"ruler/{name}.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for record, (sessions, checkpoint) in zip(records, replay_episodes(path), strict=True):
        (ask,) = checkpoint.asks
        example = re.search(r"own text:\n(.*)\n\nThat ends", ask.question.examples, re.DOTALL)
        texts = [session.turns[0].text for session in sessions]
        label = "Question:" if name == "vt" else ""
        rebuilt_input = " ".join([example[1] if example else "", *texts, label, ask.question.text])
        assert rebuilt_input.split() == record["input"].split()
        assert texts[0].splitlines()[0] in ask.question.examples
        assert max(map(len, texts)) <= MAX_PASSAGE_CHARACTERS
        assert ask.question.cue == record["answer_prefix"].strip()
        assert ask.question.max_tokens == (30 if name == "vt" else 128)
        assert len(ask.quotes) == len(record["outputs"])


def test_evidence_seen_matches_retrieval_and_truncation_window(reference_data, tmp_path):
    strategies = ["rag,k=1,reading=direct", "truncate,window=400"]
    rows = run_task(tmp_path, reference_data / "ruler/niah_single_1.jsonl", strategies, "none")
    assert all(row["evidence_seen"] for row in rows if row["strategy"].startswith("rag"))
    truncation_outcomes = [
        (row["evidence_seen"], row["evidence_age"] <= 400) for row in rows if row["strategy"].startswith("trunc")
    ]
    assert set(truncation_outcomes) == {(True, True), (False, False)}


def test_evidence_age_counts_tokens_from_the_needle(tmp_path):
    ((sessions, checkpoint),) = replay_episodes(write_records(tmp_path, make_needle_record()))
    text, count = "".join(map(render, sessions)), WorldTokenizer().count
    assert isinstance(checkpoint, Checkpoint)
    assert (checkpoint.length, checkpoint.history_tokens) == (0, count(text))
    assert checkpoint.asks[0].evidence_age == count(text[text.index(" One of the special") :])
    assert checkpoint.asks[0].quotes == ("One of the special magic numbers for red-fox is: 1234567",)


def test_legacy_and_flattened_prompts_parse_identically(tmp_path):
    record = make_needle_record()
    legacy_record = {"input": record["input"] + record["answer_prefix"], "outputs": [1234567]}
    flattened_record = record | {"input": " ".join(record["input"].split())}
    expected, *actual = [
        (sessions, checkpoint.asks[0].question, checkpoint.asks[0].gold)
        for sessions, checkpoint in replay_episodes(write_records(tmp_path, record, legacy_record, flattened_record))
    ]
    assert actual == [expected, expected]


def test_score_is_the_fraction_of_outputs_or_any_output_for_qa(tmp_path):
    instruction = "Answer the question based on the given documents."
    documents = f"Document 1:\nPears are green.\n\nDocument 2:\n{FILLER_TEXT}"
    qa_input = f"{instruction}\n\n{documents}\n\n{instruction}\n\nQuestion: What is green?"
    cwe_template = "Below is a numbered list of words.\n1. {0} 2. {0}\nQuestion: Which are common?"
    cwe_input = f"{cwe_template.format('figs')} Answer: 1. figs\n{cwe_template.format('apples')}"
    fwe_input = "Read the following coded text. apples ... pears\nQuestion: Which are frequent?"
    path = write_records(
        tmp_path,
        {"input": qa_input, "outputs": ["pears", "the fruit"], "answer_prefix": " Answer:"},
        {"input": cwe_input, "outputs": ["apples", "plums", "limes", "dates"], "answer_prefix": " Answer:"},
        {"input": fwe_input, "outputs": ["apples", "Pears"]},
        {"input": "Some notes.\nThey like apples.\nWhat do they like?", "outputs": ["apples", "figs"]},
    )
    rows = run_task(tmp_path, path, "full", "tests.benchmark.test_ruler:ConstantBackbone")
    assert {row["question_type"]: row["score"] for row in rows} == {"qa": 1, "cwe": 0.25, "fwe": 1, "other": 0.5}
    asks = [checkpoint.asks[0] for _, checkpoint in replay_episodes(path)]
    assert [ask.question.max_tokens for ask in asks] == [32, 120, 50, 128]
    assert asks[0].question.text == "What is green?"
    assert "Pears are green." in "".join(asks[0].quotes)
    assert "figs" in asks[1].question.examples
    assert [session.turns[0].text for session in asks[1].evidence] == [
        "Below is a numbered list of words.\n1. apples 2. apples"
    ]


def test_templates_reproduce_the_prompt_text(tmp_path):
    instruction = "Below is a numbered list of words."
    example = f"{instruction} 1. figs"
    prompt = f"{example}\n{instruction} 1. yams\nQuestion: Which are common?"
    path = write_records(tmp_path, {"input": prompt, "outputs": ["yams"]})
    templates = Builder().build_and_prepare("task", f"ruler:{path}").render_templates()
    (((session,), checkpoint),) = replay_episodes(path)
    prefix = templates["haystack_prefix"].format(instruction=instruction)
    assert render(session) == f"{templates['document_role']}: {prefix}1. yams\n"
    expected_text = templates["instructions"].format(instruction=instruction, example=example)
    assert checkpoint.asks[0].question.examples == expected_text


def test_limit_is_seeded_and_nested(tmp_path):
    path = write_records(tmp_path, *[make_needle_record()] * 20)

    def sample_ids(**scope):
        return {checkpoint.asks[0].id for _, checkpoint in replay_episodes(path, **scope)}

    assert len(sample_ids(limit=3)) == 3
    assert sample_ids(limit=3) < sample_ids(limit=6) != sample_ids(limit=6, seed=1)
    assert replay_episodes(path, ",answer_tokens=9", limit=1)[0][1].asks[0].question.max_tokens == 9


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"outputs": []}, "outputs: expected at least one non-blank answer"),
        ({"outputs": [" "]}, "outputs: expected at least one non-blank answer"),
        ({"input": None}, "input: "),
        ({"input": "words"}, "input does not end in a question"),
        ({"input": "[INST] " + make_needle_record()["input"]}, "input is wrapped in a chat template"),
    ],
)
def test_validation_errors_include_the_record_number(tmp_path, overrides, message):
    with pytest.raises(InputError, match=f"ruler.jsonl, record 2: {message}"):
        replay_episodes(write_records(tmp_path, make_needle_record(), make_needle_record() | overrides))


@pytest.mark.parametrize("flag", ["lengths", "facts"])
def test_lengths_and_facts_raise_input_error(tmp_path, flag):
    with pytest.raises(InputError, match=f"--{flag}"):
        replay_episodes(write_records(tmp_path, make_needle_record()), **{flag: (1024,)})


@given(st.lists(st.sampled_from(["word ", "End. ", "\n", "\n\n", " " * 700, "x" * 700, "\u8a9e" * 90, "a, b"])))
def test_passages_respect_max_length_and_preserve_text(fragments):
    text = "".join(fragments)
    passages = [text[start:end] for start, end in iter_passage_spans(text)]
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert all(0 < len(passage) <= MAX_PASSAGE_CHARACTERS for passage in passages)


@pytest.mark.parametrize(
    "template",
    [
        "A user chats with a program. USER: {} ASSISTANT:",
        "User: hello\n\nAssistant: Hello.\n\nUser: {}\n\nAssistant:",
        "<SPECIAL_10>System\n\n<SPECIAL_11>User\n{}\n<SPECIAL_11>Assistant\n",
        "<extra_id_0>System\n\n<extra_id_1>User\n{}\n<extra_id_1>Assistant\n",
        "### Instruction:\n{}\n\n### Response:\n",
        "<\uff5cUser\uff5c>{}<\uff5cAssistant\uff5c>",
        "Be brief. " * 200 + "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "{} [/INST]",
    ],
)
@pytest.mark.parametrize("prompt", [make_needle_record()["input"], "Some notes.\nWhat do they like?"], ids=len)
def test_chat_template_raises_input_error(tmp_path, template, prompt):
    with pytest.raises(InputError, match="record 1: input is wrapped in a chat template"):
        replay_episodes(write_records(tmp_path, make_needle_record() | {"input": template.format(prompt)}))


def test_text_before_the_instruction_raises_input_error(tmp_path):
    record = make_needle_record()
    with pytest.raises(InputError, match=r"chat template \('Frage:'\)"):
        replay_episodes(write_records(tmp_path, record | {"input": f"Frage: {record['input']} Antwort:"}))


def test_haystack_may_contain_a_chat(tmp_path):
    ((sessions, _),) = replay_episodes(write_records(tmp_path, make_needle_record("User: Hi\nAssistant: 1234567")))
    assert "Assistant: 1234567" in render(sessions[0])


def test_prompt_in_messages_parses_like_plain_input(tmp_path):
    record = make_needle_record()
    prompt, cue = (
        {"role": "user", "content": record["input"]},
        {"role": "assistant", "content": record["answer_prefix"]},
    )
    request_record = {"responses_create_params": {"input": [prompt]}, "answer_prefix": record["answer_prefix"]}
    records = [
        fields | {"outputs": record["outputs"]} for fields in (record, request_record, {"messages": [prompt, cue]})
    ]
    expected, *actual = [
        (sessions, checkpoint.asks[0].question)
        for sessions, checkpoint in replay_episodes(write_records(tmp_path, *records))
    ]
    assert actual == [expected, expected]
    with pytest.raises(InputError, match="expected one user message"):
        replay_episodes(write_records(tmp_path, record | {"input": [{"role": "system", "content": "Hi"}, prompt]}))
