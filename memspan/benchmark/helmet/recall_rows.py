"""HELMET's rows that contain one long `context`: JSON key-value, and its copies of RULER's tasks."""

import re
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from memspan.benchmark.datasets.answers import Answers
from memspan.benchmark.datasets.dataset import Dataset
from memspan.benchmark.datasets.instructions import format_instructions
from memspan.benchmark.fields import LenientModel, Text
from memspan.benchmark.ruler.haystack import add_haystack_question
from memspan.episodes import Gold
from memspan.events import Question

KEY_VALUE_TYPE = "json-kv"
_INSTRUCTIONS = {
    KEY_VALUE_TYPE: "They are one JSON object, and the question is one of its keys. Reply with that key's value.",
    "niah": "They give special magic values for some keys. Report every value of each key that is asked for.",
    "vt": "They hold assignments, in which a variable is given a number or takes another variable's value.",
    "cwe": "They are one numbered list of words, some of which come up far more often than the rest.",
    "fwe": "They are a text in made-up words. Dots are not words. Reply with the words alone.",
    "qa": "Answer from them, with the answer alone.",
}
_WORD_COUNT_TEMPLATES = ("Which {word_count} words come up most often?", "The {word_count} commonest words are:")
_QUESTION_AND_CUE_TEMPLATES = {
    "niah": (
        "What is given as the special magic {value_type} for {query}?",
        "The special magic {value_type} for {query}:",
    ),
    "vt": ("Which variables end up with the value {query}?", "The {count_prefix}variables equal to {query} are:"),
    "cwe": _WORD_COUNT_TEMPLATES,
    "fwe": _WORD_COUNT_TEMPLATES,
    "qa": ("{query}", "Answer:"),
}
_DEFAULT_VALUE_TYPE = "values"
_KEY_VALUE_CUE = "Value:"
_NUMBERED_LIST = re.compile(r"\s*1\. .{1,50}\s2\. ")
# A query with several keys or a UUID, for which HELMET allows more answer tokens.
_LONG_QUERY = re.compile(r",| and |[0-9a-f]{8}-[0-9a-f]{4}-")


def render_recall_templates() -> dict[str, str]:
    templates = {f"{KEY_VALUE_TYPE}.cue": _KEY_VALUE_CUE, "niah.default_value_type": _DEFAULT_VALUE_TYPE}
    for family, instruction in _INSTRUCTIONS.items():
        templates[f"{family}.instructions"] = format_instructions(instruction, ["{example}"])
    for family, (question_template, cue_template) in _QUESTION_AND_CUE_TEMPLATES.items():
        templates |= {f"{family}.question": question_template, f"{family}.cue": cue_template}
    return templates


class KeyValueRow(LenientModel):
    context: str
    question: Text
    answer: Answers
    demos: list[tuple[Text, Text]] | None = None

    def add_to_dataset(self, dataset: Dataset, history_id: str) -> None:
        instructions = format_instructions(_INSTRUCTIONS[KEY_VALUE_TYPE])
        question = Question(self.question, cue=_KEY_VALUE_CUE, max_tokens=100, examples=instructions)
        gold = Gold(self.answer[0], KEY_VALUE_TYPE, "normalised-any", (*self.answer,))
        add_haystack_question(dataset.add_history(history_id), self.context, history_id, question, gold)


class RulerRow(LenientModel):
    context: str
    query: Text | None = None
    question: Text | None = None
    answer: Answers = Field(validation_alias=AliasChoices("answer", "outputs"))
    type_needle_v: str | None = None
    num_v: int | None = None
    example: str | None = None

    @property
    def query_text(self) -> str:
        return self.query or self.question or ""

    @property
    def family(self) -> str:
        """RULER's task family, inferred from the fields and the text. HELMET takes it from its command line."""
        if self.type_needle_v or "One of the special magic" in self.context:
            return "niah"
        if self.num_v or (self.query_text.isdigit() and "VAR " in self.context):
            return "vt"
        if self.query_text:
            return "qa"
        return "cwe" if _NUMBERED_LIST.match(self.context) else "fwe"

    @model_validator(mode="after")
    def _validate_query(self) -> Self:
        # RULER's coded text always replaces its most frequent word with "...".
        if not self.query_text and self.family != "cwe" and not (self.family == "fwe" and "..." in self.context):
            raise ValueError("query is missing")
        return self

    def add_to_dataset(self, dataset: Dataset, history_id: str) -> None:
        family = self.family
        question_text, cue = self._format_question_and_cue(family)
        has_long_answer = family == "cwe" or (family == "niah" and _LONG_QUERY.search(self.query_text))
        instructions = format_instructions(_INSTRUCTIONS[family], [self.example] if self.example else [])
        question = Question(question_text, cue=cue, max_tokens=100 if has_long_answer else 50, examples=instructions)
        if family == "qa":
            gold = Gold(self.answer[0], family, "normalised-any", (*self.answer,))
        else:
            gold = Gold(", ".join(self.answer), family, "contains-all", (*self.answer,))
        add_haystack_question(dataset.add_history(history_id), self.context, history_id, question, gold)

    def _format_question_and_cue(self, family: str) -> tuple[str, str]:
        question_template, cue_template = _QUESTION_AND_CUE_TEMPLATES["qa" if self.query_text.endswith("?") else family]
        values = {
            "query": self.query_text,
            "value_type": self.type_needle_v or _DEFAULT_VALUE_TYPE,
            "count_prefix": f"{self.num_v} " if self.num_v else "",
            "word_count": len(self.answer),
        }
        return question_template.format_map(values), cue_template.format_map(values)
