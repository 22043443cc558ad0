"""Borrowed filler leaves a question's gold answer true."""

import random
import re
from collections import Counter

import pytest

from memspan import InputError, Scope
from memspan.benchmark.longmemeval.screening import MIN_PERSONAL_SESSIONS, FillerScreen
from memspan.specs import Builder
from tests.samples import make_record, write_json
from tests.tiny_models import generate_small_talk

CAR_RECORD = make_record("car", "Which car do I drive?", "a Skoda Fabia", "The clutch of my Skoda Fabia is worn.")
IMPERSONAL_TEXTS = [f"Tell me about glacier number {number}." for number in range(30)]


def select_car_episode(tmp_path, filler_texts, length, seed=0):
    """Return the episode of `CAR_RECORD`, which can only borrow its filler, and the selection's notes."""
    records = [CAR_RECORD, make_record("tea", "Which tea do I like?", "rooibos", "I like rooibos.", filler_texts)]
    task = Builder().build_and_prepare("task", f"longmemeval:{write_json(tmp_path / 'data.json', records)}")
    selection = task.select(Scope((length,), seed=seed))
    return selection.episodes[0], selection.notes


def list_filler_texts(episode):
    return [session.turns[0].text for ref, session in episode.build_history() if not ref.is_evidence]


@pytest.mark.parametrize(
    "clashing_text",
    [
        "I bought a Corolla on Saturday.",
        "Our Volvo needs new tyres.",
        "Grandad gave me his old Saab.",
        "Thanks! By the way, I\u2019ve switched to a Tesla.",
        "A Skoda Fabia is a car that anyone can drive.",
    ],
)
def test_clashing_session_is_never_borrowed_from_a_small_file(tmp_path, clashing_text):
    on_topic_text = "Is an electric car hard to drive?"
    filler_texts = [clashing_text, on_topic_text, *IMPERSONAL_TEXTS, *(f"I swam {n} laps." for n in range(20))]
    episode, _ = select_car_episode(tmp_path, filler_texts, 1400)
    assert set(list_filler_texts(episode)) == {on_topic_text, *IMPERSONAL_TEXTS}


def test_exhausted_filler_is_repeated_with_a_note(tmp_path):
    filler_texts = [*IMPERSONAL_TEXTS, *(f"I swam {n} laps." for n in range(40))]
    short_episode, short_notes = select_car_episode(tmp_path, filler_texts, 512)
    assert (max(Counter(list_filler_texts(short_episode)).values()), short_notes) == (1, ())
    long_episode, (note,) = select_car_episode(tmp_path, filler_texts, 1536)
    assert max(Counter(list_filler_texts(long_episode)).values()) == 2
    assert 1500 < list(long_episode.events())[-1].history_tokens <= 1536
    assert "1 of 2 histories repeat filler sessions" in note


def test_length_is_refused_when_no_session_passes_the_screen(tmp_path):
    with pytest.raises(InputError, match="every session could change the answer to question car"):
        select_car_episode(tmp_path, [f"I swam {n} laps." for n in range(40)], 256)


def test_large_file_lends_unrelated_personal_sessions_in_their_original_share(tmp_path):
    rng = random.Random(0)
    # The clashing sessions share no term with the question. Other sessions show that their terms occur with "car".
    clashing_texts = [f"Our Volvo is {age} years old." for age in range(30)]
    linking_texts = [f"I washed the car, a Volvo, {count} times." for count in range(30)]
    personal_texts = [
        f"I heard rumour {number}: {text}" for number, text in enumerate(generate_small_talk(MIN_PERSONAL_SESSIONS))
    ]
    impersonal_texts = [f"Tell me about glacier number {number}." for number in range(len(personal_texts))]
    filler_texts = [*clashing_texts, *linking_texts, *personal_texts, *impersonal_texts]
    episode, _ = select_car_episode(tmp_path, rng.sample(filler_texts, len(filler_texts)), 16384)
    borrowed_texts = list_filler_texts(episode)
    assert not any("Volvo" in text for text in borrowed_texts)
    assert sum(text in personal_texts for text in borrowed_texts) / len(borrowed_texts) == pytest.approx(0.5, abs=0.1)


def test_reference_questions_borrow_no_known_clash(reference_data):
    task = Builder().build_and_prepare("task", f"longmemeval:{reference_data}/longmemeval/longmemeval_s_dev.json.gz")
    screen = FillerScreen(task.corpus)
    for question_id, pattern in [
        ("07b6f563", r"\bmy (new )?(samsung galaxy s|pixel|android phone)"),
        ("2788b940", r"\bmy (weekly |\w+day )?(yoga|zumba|spin\w*|pilates|kickboxing|fitness) class"),
    ]:
        borrowed = list(screen.iter_borrowed_sessions(task.corpus.entries[question_id], random.Random(0)))

        def count_clashes(session_refs, pattern=pattern):
            turns = (turn for ref in session_refs for turn in task.corpus.spool.read_turns(ref.spool_index))
            return sum(bool(re.search(pattern, turn.text, re.IGNORECASE)) for turn in turns if turn.role == "user")

        assert count_clashes(borrowed) == 0 < count_clashes(task.corpus.filler)
