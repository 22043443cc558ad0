"""All that a memory strategy may see or return."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

Status = Literal["ok", "overflow", "error"]
DEFAULT_REPLY_TOKENS = 1024  # enough for a step-by-step answer


class EvidenceLoss(StrEnum):
    """Where evidence was lost on its way to the reader. The values are stored."""

    NEVER_STORED = "never stored"
    NOT_RETRIEVED = "not retrieved"
    DROPPED = "dropped to fit"
    LOST_FROM_SUMMARY = "lost from the summary"
    EVICTED = "evicted"
    NOT_RECALLED = "evidence not recalled"  # by a memory that names no cause


@dataclass(frozen=True)
class Turn:
    role: str
    text: str


@dataclass(frozen=True)
class Session:
    id: str  # opaque: the session's index in its stream, never the data set's own id
    date: datetime | None
    turns: tuple[Turn, ...]


@dataclass(frozen=True)
class Question:
    text: str
    date: datetime | None = None
    cue: str = ""  # the words that the reply starts with, such as "The code for your safe is"
    max_tokens: int = DEFAULT_REPLY_TOKENS
    stop: tuple[str, ...] = ()
    examples: str = ""  # worked examples, shown between the history and the question
    had_stop: bool = False  # the driver removed `stop`, so that a preamble does not end the reply
    temperature: float = 0.0  # only an agent's thoughts are sampled
    seed: str = ""

    @property
    def has_short_answer(self) -> bool:
        return bool(self.cue or self.stop or self.had_stop)


@dataclass(frozen=True)
class Excerpt:
    """A piece of recalled text, as the reader will see it."""

    text: str
    position: int = 0  # excerpts are shown in this order
    verbatim: bool = True  # False for a paraphrase, in which evidence cannot be looked for
    heading: str = ""  # the date line, for a note that replaces this excerpt


@dataclass(frozen=True)
class Reply:
    """What a model's completion and a strategy's answer have in common."""

    text: str = ""
    status: Status = "ok"
    error: str | None = None
    _: KW_ONLY
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    raw_reply: str | None = None  # the reply as generated, before reasoning and stop strings are removed
    finish_reason: str | None = None  # "stop", "length", or a server's own value
    device: str | None = None
    dtype: str | None = None
    kernel: str | None = None
    sampling: Mapping[str, Any] | None = None  # the settings that were really applied


@dataclass(frozen=True)
class Answer(Reply):
    # What reached the reader: excerpts, the whole history as text, or a state that cannot be inspected.
    recalled: tuple[Excerpt, ...] | Literal["everything", "state"] = "state"
    dropped: int = 0  # excerpts that did not fit the model's window
    notes: str | None = None
    prompt: str | None = None
    model_text: str | None = None  # `text` as the reader returned it; a `text` that differs is scored as it is
    working_bytes: int | None = None  # the model's cache or state for what was recalled
    candidates: tuple[Excerpt, ...] = ()  # what the memory selected, before it was fitted to a window or a budget
    intact_texts: tuple[str, ...] | None = None  # for a bounded cache: the passages that every head still holds


@dataclass(frozen=True)
class Footprint:
    """The bytes that a memory holds."""

    text: int = 0
    index: int = 0
    state: int = 0
