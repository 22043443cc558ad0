"""`render_templates` must report the text of real prompts, because it is hashed into each strategy's key."""

import re
from datetime import datetime

import pytest

from memspan import Question, Session, Turn
from memspan.inference.journal import Journal
from memspan.memory_strategies import templates
from memspan.memory_strategies.reader import Reader
from memspan.specs import Builder
from memspan.text.reference_tokenizer import WorldTokenizer
from tests.scripted import PROMPT_HASH_MODEL

STRATEGIES = [
    "full",
    "truncate,window=64,keep=ends",
    "summarise,budget=32",
    "rag,expand=summary,time_aware=true",
    "rag,expand=facts,reading=con-separate",
    f"rag,expand=keyphrases,format=json,writer={PROMPT_HASH_MODEL}",
]
# Named placeholders, the placeholder date and the placeholder word limit.
VARIABLE_TEXT = re.compile(r"\{\w+\}|2001/02/03 \(Sat\) 16:05|\b0(?= words)")


def test_templates_match_recorded_prompts(recorded_prompts):
    rendered_templates = templates.render_rag_templates()
    for spec in STRATEGIES:
        builder = Builder()
        strategy = builder.build_and_prepare("strategy", spec)
        rendered_templates |= strategy.render_templates()
        reader = Reader(builder.build_and_prepare("model", PROMPT_HASH_MODEL), Journal(), WorldTokenizer())
        memory = strategy.create_instance(reader)
        for index, date in enumerate([datetime(2023, 5, 1), None] * 5):
            memory.write(Session(str(index), date, (Turn("user", f"Kayak {index}."), Turn("assistant", "Noted."))))
        memory.read([Question("Which kayak?", datetime(2023, 6, 1)), Question("Whose kayak?")])

    assert {"introduction", "gap_marker", "summary_request", "chain_of_note"} <= rendered_templates.keys()
    for name, template in rendered_templates.items():
        pattern = ".*".join(map(re.escape, VARIABLE_TEXT.split(template)))
        assert any(re.search(pattern, prompt.text, re.DOTALL) for prompt in recorded_prompts), name


@pytest.mark.parametrize(
    ("target", "replacement", "spec"),
    [
        ("memory_strategies.templates.INTRODUCTION", "History:\n", "none"),
        ("text.transcript._WEEKDAYS", "MTWTFSS", "full"),
        ("memory_strategies.truncate._GAP_MARKER", "\n(gap)\n", "truncate"),
        ("memory_strategies.templates.SUMMARY_HEADING", "Summary:\n", "summarise"),
    ],
)
def test_templates_change_when_prompt_text_is_edited(monkeypatch, target, replacement, spec):
    strategy = Builder().build("strategy", spec)
    original_templates = strategy.render_templates()
    monkeypatch.setattr(f"memspan.{target}", replacement)
    assert strategy.render_templates() != original_templates
