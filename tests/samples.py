"""Small data files in LongMemEval's format, written for these tests."""

import json
import random

from tests.tiny_models import generate_small_talk

QUESTION_TYPES = ("single-session-user", "multi-session", "temporal-reasoning", "knowledge-update")
OBJECT_NAMES = ("kayak", "telescope", "accordion", "hammock", "sledge", "kettle", "canary", "loom")
COLOURS = ("turquoise", "magenta", "ochre", "indigo", "silver", "maroon", "amber", "teal")


def make_longmemeval_records(question_count=8, filler=12):
    rng, records = random.Random(0), []
    for question_index, (object_name, colour) in enumerate(zip(OBJECT_NAMES[:question_count], COLOURS, strict=False)):
        sessions = [
            (
                f"chat_{question_index}_{session_index}",
                [
                    {
                        "role": ("user", "assistant")[turn_index % 2],
                        "content": " ".join(generate_small_talk(4, f"{question_index}/{session_index}/{turn_index}")),
                    }
                    for turn_index in range(4)
                ],
            )
            for session_index in range(filler)
        ]
        for evidence_index, text in enumerate(
            [f"I repainted my {object_name} {colour}.", f"My {object_name} dried by Friday."][: 1 + question_index % 2]
        ):
            turns = [("user", "Good morning.", False), ("assistant", "Hello!", False), ("user", text, True)]
            sessions.append(
                (
                    f"answer_{question_index:08x}_{evidence_index}",
                    [
                        {"role": role, "content": content, "has_answer": has_answer}
                        for role, content, has_answer in turns
                    ],
                )
            )
        days = rng.sample(range(1, 29), len(sessions), counts=[1 + len(sessions) // 28] * 28)
        records.append(
            {
                "question_id": f"q{question_index}" + "_abs" * (question_index == 7),
                "question_type": QUESTION_TYPES[question_index % len(QUESTION_TYPES)],
                "question": f"What colour did I repaint my {object_name}?",
                "answer": colour,
                "question_date": "2023/05/30 (Tue) 23:17",
                "answer_session_ids": [session_id for session_id, _ in sessions[filler:]],
                "haystack_session_ids": [session_id for session_id, _ in sessions],
                "haystack_dates": [f"2023/05/{day:02} (Mon) 10:00" for day in days],
                "haystack_sessions": [turns for _, turns in sessions],
            }
        )
    return records


def make_record(question_id, question, answer, evidence_text, filler_texts=(), question_type="single-session-user"):
    """Return a record with one evidence session, and one filler session for each of `filler_texts`."""
    sessions = [
        [{"role": "user", "content": text, "has_answer": index == 0}, {"role": "assistant", "content": "Understood."}]
        for index, text in enumerate([evidence_text, *filler_texts])
    ]
    return {
        "question_id": question_id,
        "question_type": question_type,
        "question": question,
        "answer": answer,
        "question_date": "2023/05/30 (Tue) 23:17",
        "answer_session_ids": [f"answer_{question_id}"],
        "haystack_session_ids": [f"answer_{question_id}", *(f"{question_id}_{n}" for n in range(len(filler_texts)))],
        "haystack_dates": ["2023/05/30 (Tue) 08:00"] * len(sessions),
        "haystack_sessions": sessions,
    }


def write_json(path, records):
    path.write_text(json.dumps(records), encoding="utf-8")
    return path
