import random
import re
import tomllib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from memspan.episodes import Filler
from memspan.events import Turn
from memspan.files import compute_digest

# A template is a list of alternatives for each segment: literal text has one, and a slot has several.
_SentenceTemplate = list[list[str]]


@cache
def _load_grammar() -> list[dict[str, list[_SentenceTemplate]]]:
    """Return the sentence templates of each topic, by role."""
    grammar = tomllib.loads((files(__package__) / "small_talk.toml").read_text(encoding="utf-8"))

    def compile_template(template: str, slot_values: dict[str, list[str]]) -> _SentenceTemplate:
        parts = re.split(r"\{(\w+)\}", template)
        return [slot_values[part] if index % 2 else [part] for index, part in enumerate(parts) if part]

    return [
        {
            role: [compile_template(line, grammar["any"] | topic) for line in grammar[role]]
            for role in ("user", "assistant")
        }
        for topic in grammar["topics"]
    ]


class ChatFiller(Filler):
    """Small talk on changing topics, made from templates. It needs no download."""

    def fingerprint(self) -> dict[str, Any]:
        return {"grammar": compute_digest(_load_grammar())}

    def sentences(self, seed: str) -> Iterator[Turn]:
        rng = random.Random(seed)
        draw_uniform = rng.random  # a third of the cost of `choice`, in the most frequently executed loop
        while True:
            topic = rng.choice(_load_grammar())
            for role in ("user", "assistant") * rng.randint(1, 3):
                for template in rng.sample(topic[role], rng.randint(1, 3)):
                    yield Turn(role, "".join([choices[int(draw_uniform() * len(choices))] for choices in template]))
