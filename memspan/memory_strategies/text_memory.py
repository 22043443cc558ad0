"""The base classes of memories that select text for the reader's prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import get_annotations
from typing import Any, ClassVar

from memspan.backbones.base import Backbone
from memspan.errors import CallFailed, InputError
from memspan.events import Answer, Excerpt, Question
from memspan.memory_strategies import templates
from memspan.memory_strategies.base import Memory
from memspan.memory_strategies.chain_of_note import (
    Reading,
    build_fitting_suffixes,
    read_separate_notes,
    read_with_notes,
)
from memspan.memory_strategies.reader import ExcerptLists, Reader
from memspan.specs import Component, Size, option

NOTE_OPTIONS = ("reading", "note_tokens")
READING_HELP = "con is Chain-of-Note"
NOTE_TOKENS_HELP = "the maximum length of a note that is written in a call of its own"


def declare_opt_in_option(default: Any, help: str) -> Any:
    """Declare a text memory's option that a key covers only if it differs from `default`."""
    return field(default=default, metadata={**option(default, help).metadata, "omit_default": True})


@dataclass(frozen=True)
class Recall:
    """What a memory recalls for one question, with the results of any model calls that this took."""

    excerpts: Sequence[Excerpt]
    failure: Answer | None = None  # the question's answer, if one of those calls failed or overflowed
    notes: str = ""
    dropped_count: int = 0
    working_bytes: int | None = None  # of the largest call
    candidates: Sequence[Excerpt] = ()  # what `excerpts` was cut from, if the memory fitted them itself


class TextMemory(Memory):
    """A memory that only selects excerpts. The reader builds the prompt and generates the answer."""

    reading: Reading = declare_opt_in_option("direct", READING_HELP)
    note_tokens: Size = declare_opt_in_option(256, NOTE_TOKENS_HELP)

    no_notes_message: ClassVar[str] = "it cannot take notes; use reading=direct"
    fits_own_excerpts: ClassVar[bool] = False  # if True, the reader drops nothing under `reading=direct`

    def __init_subclass__(cls) -> None:
        # The inherited option would overwrite a subclass's own constant or method of the same name.
        if own_names := [name for name in NOTE_OPTIONS if name in vars(cls) and name not in get_annotations(cls)]:
            cls.__annotations__ = get_annotations(cls) | dict.fromkeys(own_names, ClassVar[Any])
        super().__init_subclass__()

    def recall(self, question: Question) -> Sequence[Excerpt]:
        """Return excerpts in descending priority. Those that exceed the model's window are dropped from the end."""
        raise self._make_not_implemented_error("recall(question)")

    def recall_batch(self, questions: Sequence[Question]) -> list[Recall]:
        recalls = []
        for question in questions:
            with self.reader.journal.cost_counter.attribute_charges([question]):
                excerpts = self.recall(question)
            if excerpts is None or not all(isinstance(excerpt, Excerpt) for excerpt in excerpts):
                raise CallFailed(f"{type(self).__name__}.recall must return a list of Excerpt")
            recalls.append(Recall(excerpts))
        return recalls

    def read(self, questions: Sequence[Question]) -> list[Answer]:
        if self.reader.is_plain_text or not self._takes_notes(self.reader.backbone):
            return self.answer_from_recalls(questions, self.recall_batch(questions))
        suffixes = build_fitting_suffixes(self.reader, self.get_note_writer(), questions, *self.note_settings)
        with self.reader.limit_recall(questions, suffixes):
            recalls = self.recall_batch(questions)
        return self.answer_from_recalls(questions, recalls)

    def answer_from_recalls(self, questions: Sequence[Question], recalls: Sequence[Recall]) -> list[Answer]:
        ok_questions = [question for question, recall in zip(questions, recalls, strict=True) if not recall.failure]
        answers = iter(self._read_excerpts(ok_questions, [recall.excerpts for recall in recalls if not recall.failure]))
        return [recall.failure or _add_recall_results(next(answers), recall) for recall in recalls]

    def _read_excerpts(self, questions: Sequence[Question], excerpt_lists: ExcerptLists) -> list[Answer]:
        if self.reader.is_plain_text or not self._takes_notes(self.reader.backbone):
            allow_dropping = not (self.evidence_only or self.fits_own_excerpts)
            return self.reader.answer_questions(questions, excerpt_lists, allow_dropping=allow_dropping)
        reading, max_note_tokens = self.note_settings
        read_function = read_with_notes if reading == "con" else read_separate_notes
        return read_function(
            self.reader, self.get_note_writer(), questions, excerpt_lists, max_note_tokens, not self.evidence_only
        )

    def _takes_notes(self, backbone: Backbone) -> bool:
        return self.note_settings[0] != "direct" and backbone.can_read

    def get_note_writer(self) -> Backbone | None:
        """Return the model that takes notes, if it is not the reader's."""
        return None

    @cached_property
    def note_settings(self) -> tuple[Reading, int]:
        """The values of `reading` and `note_tokens`, or the default in place of one that a plug-in redefines."""
        return (
            self.reading if self._has_note_option("reading") else TextMemory.reading,
            self.note_tokens if self._has_note_option("note_tokens") else TextMemory.note_tokens,
        )

    def get_explicit_note_options(self) -> dict[str, str]:
        """Return the options in the spec that affect only `read`, and not `recall`."""
        return {name: value for name, value in self.spec.options if self._has_note_option(name)}

    def _has_note_option(self, name: str) -> bool:
        """Return False if a subclass has given `name` a meaning of its own."""
        return name in NOTE_OPTIONS and self.get_options().get(name) is TextMemory.get_options()[name]

    def _start_with_reader(self, reader: Reader) -> None:
        _ = self.note_settings  # before `start` can assign an attribute of the same name
        super()._start_with_reader(reader)

    def prepare(self) -> None:
        if self.note_settings[0] == "direct" and "note_tokens" in self.get_explicit_note_options():
            raise InputError(f"{self.label}: note_tokens= has no effect with reading=direct")

    def explain_unsuited(self, backbone: Backbone) -> str | None:
        if reason := self.unsuited(backbone):
            return reason
        if self._takes_notes(backbone) and not (self.get_note_writer() or backbone).can_write:
            return self.no_notes_message
        return None

    def get_identity_settings(self, get_nested_key: Callable[[Component], str | None]) -> dict[str, Any]:
        settings, options = super().get_identity_settings(get_nested_key), self.get_options()
        return {
            name: value
            for name, value in settings.items()
            if not (name in options and options[name].metadata.get("omit_default") and value == options[name].default)
        }

    def render_templates(self) -> dict[str, str]:
        note_templates = {} if self.note_settings[0] == "direct" else templates.render_note_templates()
        return super().render_templates() | note_templates


class BatchedTextMemory(TextMemory):
    """A text memory that recalls for all questions at once, so that its model calls share a batch."""

    def compute_recalls(self, questions: Sequence[Question]) -> list[Recall]:
        """Must charge each model call to its question."""
        raise NotImplementedError

    def recall(self, question: Question) -> Sequence[Excerpt]:
        (recall,) = self.compute_recalls([question])
        if recall.failure:
            raise CallFailed(
                recall.failure.error or f"a prompt of {self.label} exceeds the window or the memory budget"
            )
        return recall.excerpts

    def recall_batch(self, questions: Sequence[Question]) -> list[Recall]:
        is_recall_overridden = type(self).recall is not BatchedTextMemory.recall
        return super().recall_batch(questions) if is_recall_overridden else self.compute_recalls(questions)


def _add_recall_results(answer: Answer, recall: Recall) -> Answer:
    return replace(
        answer,
        notes=recall.notes + (answer.notes or "") if recall.notes else answer.notes,
        dropped=answer.dropped + recall.dropped_count,
        candidates=(*recall.candidates, *recall.excerpts),
        working_bytes=max(answer.working_bytes or 0, recall.working_bytes or 0) or answer.working_bytes,
    )
