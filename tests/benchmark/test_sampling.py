"""Samples are proportional and nested, and a widened run has the rows of a fresh one."""

import json
import random
from collections import Counter
from fractions import Fraction

import pytest

from memspan import Checkpoint, Scope
from memspan.benchmark.sampling import sample_stratified
from memspan.events import DEFAULT_REPLY_TOKENS
from memspan.specs import Builder
from memspan.store.reading import RunReader
from memspan.sweep.config import Sweep
from memspan.sweep.plan import make_plan
from tests.samples import QUESTION_TYPES, make_record, write_json
from tests.scripted import PROMPT_HASH_MODEL

LENGTHS = (128, 256, 384, 512)
COMPARED_COLUMNS = ("task", "episode", "length", "question_id", "history_tokens", "evidence_age", "response")


def sample_pairs(pairs, limit, seed=0):
    return sample_stratified(pairs, limit, seed, lambda pair: pair)


@pytest.mark.parametrize("seed", range(40))
def test_every_sample_is_proportional_nested_and_independent_of_input_order(seed):
    rng = random.Random(seed)
    type_sizes = {f"type-{index}": rng.choice([1, 2, 7, 30, 133]) for index in range(rng.randint(1, 9))}
    pairs = [(name, f"{name}/{index}") for name, size in type_sizes.items() for index in range(size)]
    order, counts = sample_pairs(pairs, None, seed), Counter()
    assert sorted(order) == sorted(pairs)
    for sample_size, (sampled_type, _) in enumerate(order, 1):
        counts[sampled_type] += 1
        assert all(
            abs(counts[name] - Fraction(sample_size * size, len(pairs))) < 1 for name, size in type_sizes.items()
        )
    for limit in (1, rng.randint(1, len(pairs)), len(pairs) + 1):
        assert sample_pairs(rng.sample(pairs, len(pairs)), limit, seed) == order[:limit]


def test_sample_means_over_seeds_match_the_population_mean():
    pairs = [("rare" if index < 20 else "common", str(index)) for index in range(100)]
    counts = Counter(pair for seed in range(300) for pair in sample_pairs(pairs, 25, seed))
    assert all(counts[pair] / 300 == pytest.approx(0.25, abs=0.1) for pair in pairs)


@pytest.fixture
def longmemeval_spec(tmp_path):
    """24 questions, half of one type, whose evidence needs from 30 to 330 tokens."""
    records = [
        make_record(
            f"q{index}",
            f"What is in drawer {index}?",
            "string",
            f"I keep string in drawer {index}." + " Really." * (50 * (index % 4) * (index % 3 == 0)),
            [f"Describe volcano {index}-{number}." for number in range(4)],
            QUESTION_TYPES[max(index % 6 - 2, 0)],
        )
        for index in range(24)
    ]
    return f"longmemeval:{write_json(tmp_path / 'questions.json', records)}"


@pytest.fixture
def history_spec(tmp_path):
    """Two histories of about 600 tokens, whose questions can be asked in different ranges of lengths."""
    rng, records = random.Random(0), []
    for history in ("north", "south"):
        for index in range(24):
            message = {"role": "user", "content": f"Shelf {index} holds jars. " + "The rain kept falling. " * 3}
            records.append({"history": history, "id": f"s{index}", "messages": [message]})
        records += [
            {
                "history": history,
                "id": f"q{index}",
                "question": f"What is on shelf {index}?",
                "answer": "jars",
                "type": rng.choice("aaabbc"),
                "evidence": [f"s{index}"],
                "after": f"s{rng.choice([23, 23, min(index + 6, 23)])}",
            }
            for index in range(16)
        ]
    return f"history:{write_json(tmp_path / 'history.json', records)}"


@pytest.fixture(params=["longmemeval_spec", "history_spec"])
def task_spec(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def run_task(run_sweep, task_spec):
    def get_compared_rows(**settings):
        rows = run_sweep(task=task_spec, strategy="full", model=PROMPT_HASH_MODEL, **settings)
        return [{column: row[column] for column in COMPARED_COLUMNS} for row in rows]

    return get_compared_rows


@pytest.mark.parametrize("seed", range(4))
def test_adding_longer_lengths_and_questions_equals_a_fresh_run(run_task, tmp_path, seed):
    rng = random.Random(seed)
    settings = {"seed": seed, "questions": rng.choice([None, 2])}
    for length_count, limit in zip((1, 2, 4), sorted(rng.sample(range(10, 36), 3)), strict=True):
        settings |= {"lengths": list(LENGTHS[:length_count]), "limit": limit}
        widened_rows = run_task(out=tmp_path / "widened", **settings)
    assert widened_rows == run_task(**settings)


@pytest.mark.parametrize("seed", range(4))
def test_lengths_run_in_any_order_equal_a_fresh_run(run_task, task_spec, tmp_path, seed):
    rng = random.Random(seed)
    settings = {"seed": seed, "limit": rng.choice([14, 20, None])}
    for length in rng.sample(LENGTHS, len(LENGTHS)):
        widened_rows = run_task(out=tmp_path / "widened", lengths=length, **settings)
    assert widened_rows == run_task(out=tmp_path / "fresh", lengths=list(LENGTHS), **settings)
    assert {(row["task"], row["length"]) for row in widened_rows} == {(task_spec, length) for length in LENGTHS}
    assert read_task_notes(tmp_path / "widened") == read_task_notes(tmp_path / "fresh")


def read_task_notes(directory):
    with RunReader(directory) as reader:
        return [note for part in reader.get_parts() if part.role == "task" for note in part.detail["notes"]]


def test_format_1_rows_are_reused_unless_limit_now_draws_another_sample(history_spec):
    def get_format1_key(**settings):
        plan = make_plan(Sweep(task=history_spec, strategy="none", model="none", **settings))
        return plan.arms[0].get_parts()[0].format1_key

    assert get_format1_key() == get_format1_key(lengths=512) == get_format1_key(limit=99) != get_format1_key(limit=9)


def test_unchanged_histories_are_stored_apart_from_lengths(run_task, task_spec, tmp_path):
    run_task(out=tmp_path / "run", limit=6)
    rows = run_task(out=tmp_path / "run", limit=6, lengths=512)
    assert {(row["task"], row["length"]) for row in rows} == {(task_spec, 0), (f"{task_spec} #2", 512)}


def test_history_questions_get_the_default_reply_limit(history_spec):
    for options, expected_limit in [("", DEFAULT_REPLY_TOKENS), (",answer_tokens=64", 64)]:
        episode = Builder().build_and_prepare("task", history_spec + options).select(Scope()).episodes[0]
        asks = [ask for event in episode.events() if isinstance(event, Checkpoint) for ask in event.asks]
        assert {ask.question.max_tokens for ask in asks} == {expected_limit}


def test_retrieve_and_run_take_the_same_proportional_sample(run_cli, run_sweep, longmemeval_spec, tmp_path):
    assert run_cli("retrieve", "--task", longmemeval_spec, "--limit", "12", "--out", "log.jsonl")[0] == 0
    records = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text(encoding="utf-8").splitlines()]
    assert sorted(Counter(record["question_type"] for record in records).values()) == [2, 2, 2, 6]
    rows = run_sweep(task=longmemeval_spec, strategy="none", model="none", limit=12)
    assert {row["question_id"] for row in rows} == {record["question_id"] for record in records}
