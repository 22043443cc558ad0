"""Tasks, episodes and gold: what only the driver and the judges see."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from memspan.errors import InputError
from memspan.events import Question, Session, Turn
from memspan.inference.journal import Journal
from memspan.records import RecordSchema
from memspan.specs import Builder, Component
from memspan.text.reference_tokenizer import ReferenceTokenizer, WorldTokenizer


@dataclass(frozen=True)
class Gold:
    text: str
    question_type: str
    rule: str = "free-text"  # the spec of a scoring rule
    accepted: tuple[str, ...] = ()  # the strings that the rule looks for
    pattern: str = ""  # under "values": matches anything that could be an answer
    ignored: tuple[str, ...] = ()  # under "values": matches that are part of the question
    grades: tuple[float, ...] = ()  # under "ranking": the relevance of each accepted id
    unanswerable: bool = False

    def to_json(self) -> str:
        return json.dumps(_GOLD_SCHEMA.encode_record(self))

    @classmethod
    def from_json(cls, text: str) -> "Gold":
        return _GOLD_SCHEMA.decode_record(json.loads(text))


_GOLD_SCHEMA = RecordSchema(
    Gold,
    version=1,
    attributes={
        "text": "text",
        "question_type": "question_type",
        "rule": "rule",
        "accepted": "accepted",
        "pattern": "pattern",
        "ignored": "ignored",
        "grades": "grades",
        "unanswerable": "unanswerable",
    },
)


@dataclass(frozen=True)
class Ask:
    """A question with its gold beside it."""

    id: str
    question: Question
    gold: Gold
    evidence: tuple[Session, ...] = ()  # all that the `oracle` control is given
    quotes: tuple[str, ...] = ()  # the text that must reach the reader
    evidence_age: int | None = None
    facts: int | None = None
    chance: float | None = None
    # In a closed loop:
    restatements: tuple[tuple[str, ...], ...] = ()  # for each quote, other texts that would serve in its place
    mention_age: int | None = None  # `evidence_age`, counted from the latest correct mention
    is_loop_collapsed: bool | None = None

    def select_evidence_turns(self) -> tuple[Session, ...]:
        """Return `evidence` with only the turns that contain a quote or, without quotes, only the user's turns."""

        def is_required(turn: Turn) -> bool:
            return any(quote in turn.text for quote in self.quotes) if self.quotes else turn.role == "user"

        sessions = (replace(session, turns=tuple(filter(is_required, session.turns))) for session in self.evidence)
        return tuple(session for session in sessions if session.turns) or self.evidence


@dataclass(frozen=True)
class Checkpoint:
    length: int  # as asked for; 0 for a history that runs unchanged
    history_tokens: int
    asks: tuple[Ask, ...]


@dataclass(frozen=True)
class Scope:
    """How much of a task to run."""

    lengths: tuple[int, ...] = ()
    facts: tuple[int, ...] = ()
    streams: int = 5
    questions: int | None = None
    limit: int | None = None
    seed: int = 0
    yardstick: ReferenceTokenizer = WorldTokenizer()


# Answers from the memory under test, which holds all sessions yielded so far. `Question.seed` identifies the step.
type ThoughtGenerator = Callable[[Question], str]


@dataclass(frozen=True)
class Episode(ABC):
    """One history. A small value: the text is made or read only when `events` is called."""

    id: str  # under one task, equal ids mean that one history is a prefix of the other
    stream: str  # episodes that share randomness; intervals resample these
    tokens: int  # an estimate, for the progress bar

    endless: ClassVar[bool] = False  # whether a later run may continue it to a greater length

    @abstractmethod
    def events(self) -> Iterator[Session | Checkpoint]:
        """The same events every time."""

    def run_loop(self, generate_thought: ThoughtGenerator) -> Iterator[Session | Checkpoint]:
        """The driver calls this. A history that the model writes in part overrides it."""
        return self.events()


@dataclass(frozen=True)
class Selection:
    episodes: Sequence[Episode]
    notes: tuple[str, ...] = ()  # what was left out, and why
    variant: str = ""  # selections whose rows must not share a curve differ in this
    excluded_streams: tuple[str, ...] = ()  # left out at every length; rows stored for them earlier are not read
    format1_variant: str | None = None  # replaces `variant` in the key of store format 1


class Task(Component):
    part_role: ClassVar[str] = "task"
    is_plain_text: ClassVar[bool] = False  # if so, each gold continues its question's text, and is scored
    is_closed_loop: ClassVar[bool] = False  # if so, the model writes part of each history, in `run_loop`

    def select(self, scope: Scope) -> Selection:
        """Raises InputError at once if the scope makes no sense for this task."""
        raise NotImplementedError


def rebuild_task(label: str, detail: Mapping[str, Any]) -> tuple[Any, Scope]:
    """Return the task that a stored part describes, and a scope with its seed and tokenizer."""
    builder = Builder()
    task = builder.build_and_prepare("task", detail["spec"])
    if _list_fingerprints(task.get_description()) != _list_fingerprints(detail):
        raise InputError(f"the data of {label} has changed since the run, so its histories cannot be rebuilt")
    return task, Scope(seed=detail["seed"], yardstick=builder.build("tokenizer", detail["tokenizer"]))


def _list_fingerprints(description: Mapping[str, Any]) -> list[Any]:
    nested_descriptions = [value for value in description["options"].values() if isinstance(value, dict)]
    return [description["fingerprint"], *map(_list_fingerprints, nested_descriptions)]


class Filler(Component):
    """The text between a probe's facts."""

    part_role: ClassVar[str] = "filler"

    def use_journal(self, journal: Journal) -> None:
        """Called before a run. Filler that a model writes goes through this, so it is written once."""

    def list_notes(self) -> Sequence[str]:
        """Return what was skipped in the filler's source."""
        return ()

    def sentences(self, seed: str) -> Iterator[Turn]:
        """Endless short pieces of one line each. Neighbours with the same role are joined into a turn."""
        raise NotImplementedError
