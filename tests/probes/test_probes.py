import math
import re
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memspan import Checkpoint, Gold, InputError, Scope, Session, render
from memspan.conformance import TASK_CHECKS
from memspan.judges.rules import score_values
from memspan.probes.belongings import ADJECTIVES, NOUNS, OWNERS, belonging
from memspan.probes.dice import Dice
from memspan.probes.filler.chat import ChatFiller
from memspan.probes.names import generate_common_name, generate_random_name
from memspan.probes.questions import YES_NO_PATTERN
from memspan.specs import Builder
from tests.scripted import CONSTANT_MODEL, PERFECT_MODEL, PROMPT_HASH_MODEL

PROBES = [
    "pets",
    "pets,names=common",
    "pets,ask=age,every=32",
    "pets,ask=age,names=common,absent=0.25,shots=2",
    "needle",
    "needle,every=24,distractors=3",
    "needle,every=32,values=3,distractors=1",
    "needle,every=24,indirect=true",
    "needle,absent=0.5,shots=3",
    "kv",
    "kv,digits=20,absent=0.3,every=64",
    "updates",
    "updates,changes=4,every=24,absent=0.2",
    "chain",
    "chain,hops=4,every=24,shots=1",
    "order",
    "icl",
    "icl,labels=3,every=40",
]


def generate_events(task, **scope):
    episodes = Builder().build_and_prepare("task", task).select(Scope(streams=1, **scope)).episodes
    return [event for episode in episodes for event in episode.events()]


def render_history(events):
    return "".join(render(event) for event in events if isinstance(event, Session))


@pytest.mark.parametrize("task", PROBES)
@pytest.mark.parametrize("check", TASK_CHECKS)
def test_probe_passes_conformance_check(task, check):
    check(task)


@pytest.mark.parametrize("task", PROBES)
def test_independent_solver_scores_100_percent_from_history_and_evidence(run_sweep, task):
    rows = run_sweep(
        task=task, strategy=["full", "oracle"], model=PERFECT_MODEL, lengths="512,2k,40k", streams=2, questions=12
    )
    assert len(rows) >= 90
    assert [row for row in rows if row["score"] != 1] == []


@pytest.mark.parametrize("task", PROBES)
def test_empty_memory_scores_only_on_absent_keys(run_sweep, task):
    rows = run_sweep(task=task, strategy="none", model=PERFECT_MODEL, lengths="2k", streams=4, questions=12)
    assert all(row["score"] == (row["question_type"] == "absent") == row["unanswerable"] for row in rows)


@pytest.mark.parametrize(
    ("task", "guess"),
    [
        ("pets", "yes"),
        ("order", "no"),
        ("pets,ask=age", "7"),
        ("needle", "1234"),
        ("kv", "00000000"),
        ("updates", "5000"),
        ("chain", "9999"),
    ],
)
def test_constant_response_scores_chance(run_sweep, task, guess):
    rows = run_sweep(
        task=task, strategy="none", model=f"{CONSTANT_MODEL},reply={guess}", lengths="4k", streams=60, questions=20
    )
    chance, mean_score = rows[0]["chance"], sum(row["score"] for row in rows) / len(rows)
    assert abs(mean_score - chance) <= 3 * math.sqrt(chance * (1 - chance) / len(rows)) + 1 / len(rows)
    assert mean_score == 0.5 or task not in ("pets", "order")


def test_icl_labels_are_uniformly_distributed():
    *_, checkpoint = generate_events("icl,labels=4", lengths=(2048,), questions=32)
    assert Counter(Counter(ask.gold.text for ask in checkpoint.asks).values()) == {8: 4}
    assert checkpoint.asks[0].chance == 0.25


@pytest.mark.parametrize("task", PROBES)
def test_shorter_stream_is_prefix_of_longer_stream(task):
    assert render_history(generate_events(task, lengths=(700, 3000), questions=3)).startswith(
        render_history(generate_events(task, lengths=(2048,)))
    )
    assert render_history(generate_events(task, lengths=(2048,), seed=1)) != render_history(
        generate_events(task, lengths=(2048,))
    )


@pytest.mark.parametrize("every", [24, 50, 128, 1000])
def test_fact_count_follows_interval_and_questions_cover_all_ages(every):
    *_, checkpoint = generate_events(f"needle,every={every}", lengths=(16384,), questions=8)
    assert 16384 - 32 < checkpoint.history_tokens <= 16384
    assert checkpoint.asks[0].facts == round(16384 / every)
    assert {ask.evidence_age * 4 // 16384 for ask in checkpoint.asks} == {0, 1, 2, 3}


def test_fact_count_and_age_options_are_independent_of_length():
    def collect_asks(task):
        events = generate_events(task, lengths=(1024, 4096, 16384), questions=2)
        return [(event.history_tokens, ask) for event in events if isinstance(event, Checkpoint) for ask in event.asks]

    assert {ask.facts for _, ask in collect_asks("needle,facts=6")} == {6}
    assert all(abs(ask.evidence_age - 600) < 200 for _, ask in collect_asks("needle,age=600"))
    assert all(
        ask.facts == 4 and history_tokens - ask.evidence_age < 256
        for history_tokens, ask in collect_asks("needle,facts=4,place=early,every=48")
    )


def test_pets_openings_and_checkpoints_match_fact_counts():
    events = generate_events("pets", facts=(1, 4, 6, 16, 100))
    for session in (render(event) for event in events if isinstance(event, Session)):
        assert int(re.search(r"I have (\d+) pets?\.", session)[1]) == len(re.findall(r" is a (?:dog|cat)\.", session))
    checkpoints = [event for event in events if isinstance(event, Checkpoint)]
    assert sorted(
        (checkpoint.length, checkpoint.asks[0].facts, len(checkpoint.asks)) for checkpoint in checkpoints
    ) == [(fact_count, fact_count, min(fact_count, 8)) for fact_count in (1, 4, 6, 16, 100)]


@pytest.mark.parametrize("generate_name", [generate_random_name, generate_common_name, belonging])
def test_name_generator_returns_100000_unique_names(generate_name):
    dice = Dice("names")
    assert len({generate_name(dice, index) for index in range(100_000)}) == 100_000


@given(st.integers(1, 300), st.text(max_size=4))
def test_dice_shuffled_and_spread_return_permutations(count, seed):
    dice = Dice(seed)
    assert sorted(dice.shuffled("x", index, count) for index in range(count)) == list(range(count))
    assert sorted(dice.spread("x", count)) == list(range(count))


def test_indirect_question_shares_no_word_with_fact():
    *_, checkpoint = generate_events("needle,indirect=true,every=24", lengths=(40_000,), questions=2000)
    for ask in checkpoint.asks:
        fact_words, question_words = (
            set(re.findall(r"[a-z]{2,}", text.lower()))
            for text in (ask.quotes[0], f"{ask.question.text} {ask.question.cue}")
        )
        assert not fact_words & question_words


def test_chat_filler_is_varied_and_excludes_fact_vocabulary():
    sentences = [turn.text for turn in islice(ChatFiller().sentences("seed"), 20_000)]
    words = set(re.findall(r"\w+", " ".join(sentences).lower()))
    assert len(set(sentences)) > 4000
    assert not words & {word for pair in NOUNS + OWNERS for word in pair}
    assert not words & {"code", "dog", "cat", "pets", "label", "key", "bought"}
    assert not any(character.isdigit() for word in words for character in word)
    assert len({word for pair in NOUNS + ADJECTIVES + OWNERS for word in pair}) == 2 * len(NOUNS + ADJECTIVES + OWNERS)


def test_file_filler_skips_sentences_matching_reserved_pattern(tmp_path, longmemeval):
    path = tmp_path / "my book, part 1.txt"
    path.write_text("Whales sing. The code for my red safe is 1111.\n\nTides turn. " + "\u6ce2" * 500, encoding="utf-8")
    text = render_history(generate_events(f"needle,filler={path}", lengths=(2048,)))
    assert "Whales sing." in text
    assert "1111" not in text
    assert "I repainted my" in render_history(generate_events(f"needle,filler={longmemeval}", lengths=(30_000,)))


def test_self_talk_is_generated_once_and_shared_by_all_arms(run_sweep, recorded_prompts):
    task = f"needle,facts=2,place=early,filler=[self-talk:{PROMPT_HASH_MODEL},goal=map the moon]"
    rows = run_sweep(
        task=task,
        strategy=["full", "truncate,window=1k"],
        model=PERFECT_MODEL,
        lengths=512,
        streams=2,
        keep_prompts=True,
    )
    generation_requests = [(prompt.seed, prompt.text) for prompt in recorded_prompts if "map the moon" in prompt.text]
    assert len(generation_requests) == len(set(generation_requests)) > 20
    assert [row["prompt"] for row in rows[:4]] == [row["prompt"] for row in rows[4:]]
    assert all(row["score"] == 1 and "assistant: print " in row["prompt"] for row in rows)


@pytest.mark.parametrize(
    ("task", "scope", "expected_message"),
    [
        ("needle", {"lengths": (16, 1024)}, "16 tokens is too short"),
        ("needle", {"lengths": (125,)}, "too short"),
        ("pets", {"lengths": (16,)}, "too short"),
        ("chain,hops=9", {"lengths": (512,)}, "too short"),
        ("needle,facts=100", {"lengths": (1024,)}, "too short for 100 facts"),
        ("needle,every=8", {}, "at least 24"),
        ("needle,place=early", {}, "needs facts="),
    ],
)
def test_infeasible_stream_raises_input_error(task, scope, expected_message):
    with pytest.raises(InputError, match=expected_message):
        generate_events(task, **scope)


@pytest.mark.parametrize(
    ("gold", "pattern", "response", "expected_score"),
    [
        ("12", r"\d+", "12 years old", 1),
        ("12", r"\d+", "112", 0),
        ("12", r"\d+", "10, 11, 12, 13", 0),
        ("12", r"\d+", "", 0),
        ("12", r"\d+", "On 2021/08/18 (Wed) 06:35 you said 12.", 1),
        ("4821", r"\d{3,}", "It is 4,821", 1),
        ("4821", r"\d{3,}", "4821,1234", 0),
        ("4821", r"\d{3,}", "I don't know; 4821?", 0),
        ("yes", YES_NO_PATTERN, "Yes, it is.", 1),
        ("yes", YES_NO_PATTERN, "yes and no", 0),
        ("no", YES_NO_PATTERN, "There is no mention of it.", 0),
        ("no", YES_NO_PATTERN, "I do not know", 0),
        ("yes", YES_NO_PATTERN, "Yes. There is no other entry.", 1),
        ("yes", YES_NO_PATTERN, "yes or no or maybe", 0),
        ("no", YES_NO_PATTERN, "No it is a cat", 1),
    ],
)
def test_values_rule_returns_expected_score(gold, pattern, response, expected_score):
    assert score_values(Gold(gold, "probe", "values", (gold,), pattern), response) == expected_score
