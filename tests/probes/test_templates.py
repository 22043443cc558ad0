"""`render_templates` must report the text of real prompts, because it is hashed into each component's key."""

import re
from itertools import islice

import pytest

from memspan import Checkpoint, Scope
from memspan.probes.pets import Pets
from memspan.specs import Builder
from tests.probes.test_probes import PROBES, render_history
from tests.scripted import PROMPT_HASH_MODEL


@pytest.mark.parametrize("task", PROBES)
def test_probe_templates_match_events_generated_from_same_seed(task, monkeypatch):
    probe = Builder().build_and_prepare("task", task)
    (episode,) = probe.select(Scope(facts=(32,), streams=1, questions=64)).episodes
    monkeypatch.setattr("memspan.probes.base._TEMPLATE_SEED", episode.seed)
    events, templates = list(episode.events()), probe.render_templates()
    (checkpoint,) = (event for event in events if isinstance(event, Checkpoint))
    (question,) = (ask.question for ask in checkpoint.asks if ask.id == "item-0")

    assert all(templates[f"statement_{step}"] in render_history(events) for step in range(probe.steps))
    assert (question.text, question.cue) in [
        (templates[f"{polarity}_question"], templates[f"{polarity}_cue"]) for polarity in ("affirmative", "negative")
    ]
    line_prefix = re.compile(r"^\w+:", re.MULTILINE)
    assert line_prefix.findall(question.examples) == line_prefix.findall(templates.get("example", "")) * probe.shots


def test_probe_templates_change_when_opening_is_reworded(monkeypatch):
    probe = Builder().build_and_prepare("task", "pets")
    original_templates = probe.render_templates()
    assert probe.render_templates() == original_templates
    monkeypatch.setattr(Pets, "format_opening", lambda self, statement_count: f"I own {statement_count} pets.")
    assert probe.render_templates() != original_templates


def test_self_talk_templates_match_generated_prompts(recorded_prompts):
    filler = Builder().build_and_prepare("filler", f"self-talk:{PROMPT_HASH_MODEL},goal=map the moon")
    templates = filler.render_templates()
    assert len(list(islice(filler.sentences("seed"), 20))) == 20
    assert len(recorded_prompts) >= len(templates) == 4
    for template, prompt in zip(templates.values(), recorded_prompts, strict=False):
        pattern = ".+".join(map(re.escape, template.split("{thought}")))
        assert re.fullmatch(pattern, prompt.text, re.DOTALL)
