"""The `ruler` task."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field, model_validator

from memspan.benchmark.datasets.answers import Answers
from memspan.benchmark.datasets.dataset import Dataset
from memspan.benchmark.datasets.instructions import format_instructions
from memspan.benchmark.datasets.task import DatasetTask
from memspan.benchmark.fields import LenientModel, Message
from memspan.benchmark.records import iter_json_records, validate_record
from memspan.benchmark.ruler.haystack import add_haystack_question
from memspan.benchmark.ruler.prompt import OTHER_FAMILY, parse_prompt
from memspan.episodes import Gold, Scope, Selection
from memspan.errors import InputError
from memspan.events import Question
from memspan.files import cache_by_file_version, require_file

_MAX_ANSWER_TOKENS = {"niah": 128, "vt": 30, "cwe": 120, "fwe": 50, "qa": 32, OTHER_FAMILY: 128}  # RULER's limits
_HAYSTACK_PREFIX = "{instruction}\n"


class _RulerRecord(LenientModel):
    input: str
    outputs: Answers = Field(validation_alias=AliasChoices("outputs", "answer"))
    answer_prefix: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _unwrap_messages(cls, raw_record: dict[str, Any]) -> dict[str, Any]:
        """Accept the prompt as a user message, and the answer prefix as a following assistant message."""
        request = raw_record.get("responses_create_params")
        request = request if isinstance(request, dict) and "input" not in raw_record else raw_record
        prompt = request.get("input", request.get("messages"))
        if not isinstance(prompt, list):
            return raw_record | {"input": prompt} if prompt else raw_record
        messages = [Message.model_validate(message) for message in prompt]
        if (roles := [message.role for message in messages]) not in (["user"], ["user", "assistant"]):
            raise ValueError(
                f"input has messages with the roles {roles[:5]}; expected one user message, "
                "optionally followed by an assistant message that holds the answer prefix"
            )
        texts = [message.content for message in messages]
        return raw_record | dict(zip(("input", "answer_prefix"), texts, strict=False))


class Ruler(DatasetTask):
    """A file from RULER's generator, scored by RULER's rule."""

    @cached_property
    def dataset(self) -> Dataset:
        return _load_dataset(require_file(self.target))

    def render_templates(self) -> dict[str, str]:
        return super().render_templates() | {
            "haystack_prefix": _HAYSTACK_PREFIX,
            "instructions": format_instructions("{instruction}", ["{example}"]),
        }

    def select(self, scope: Scope) -> Selection:
        selection = super().select(scope)
        question_types = [entry.gold.question_type for _, entry in self.dataset.list_questions()]
        if unrecognised_count := question_types.count(OTHER_FAMILY):
            note = (
                f"{unrecognised_count} prompts match none of RULER's templates: the last line of each is its question, "
                "the rest is history, and the score is the fraction of outputs in the response"
            )
            return replace(selection, notes=(*selection.notes, note))
        return selection


def _read_dataset(path: Path) -> Dataset:
    dataset = Dataset()
    # The `index` field is not usable as an id: some generators store the needle's position in it.
    for record_number, (location, raw_record) in enumerate(iter_json_records(path), 1):
        if isinstance(raw_record, dict) and "input" not in raw_record and raw_record.keys() & {"context", "ctxs"}:
            raise InputError(f"{location}: input is missing; for HELMET's files, use helmet:PATH")
        record = validate_record(_RulerRecord, raw_record, location)
        try:
            prompt = parse_prompt(record.input, record.answer_prefix or "")
        except ValueError as error:
            raise InputError(f"{location}: {error}") from error
        instructions = format_instructions(prompt.instruction, [prompt.example] if prompt.example else [])
        max_tokens = _MAX_ANSWER_TOKENS[prompt.family]
        question = Question(prompt.question, cue=prompt.cue, max_tokens=max_tokens, examples=instructions)
        rule = "contains-any" if prompt.family == "qa" else "contains-all"
        gold_text = record.outputs[0] if rule == "contains-any" else ", ".join(record.outputs)
        gold = Gold(gold_text, prompt.family, rule, (*record.outputs,))
        # The instruction also precedes the haystack, as in RULER: a fixed-state model must know what to retain.
        # As a separate session it would outrank the needle in retrieval, because it shares the question's terms.
        prefix = _HAYSTACK_PREFIX.format(instruction=prompt.instruction)
        record_id = str(record_number)
        add_haystack_question(dataset.add_history(record_id), prompt.haystack, record_id, question, gold, prefix)
    return dataset


_load_dataset = cache_by_file_version(_read_dataset)
