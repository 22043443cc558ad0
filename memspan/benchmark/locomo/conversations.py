"""Reads and validates a LoCoMo file. Its observations, session summaries and event summaries are never read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from memspan.benchmark.dates import parse_date
from memspan.benchmark.field_names import normalise_field_names
from memspan.benchmark.fields import Id, LenientModel, Text, TextList, normalise_unicode
from memspan.benchmark.records import iter_json_records, validate_record
from memspan.errors import InputError
from memspan.events import Session
from memspan.files import cache_by_file_version
from memspan.judges.free_text.refusals import is_refusal
from memspan.memory_strategies.retrieval.attribution import NamedTurn

CATEGORY_NAMES = {1: "multi-hop", 2: "temporal", 3: "open-domain", 4: "single-hop", 5: "adversarial"}
IMAGE_TEMPLATE = "{text} [image: {caption}]"
_SESSION_KEY = re.compile(r"session_?(\d{1,9})(_date_?time)?")
_TURN_ID = re.compile(r"D:? ?(\d{1,9}) ?: ?(\d{1,9})", re.IGNORECASE)

TrimmedText = Annotated[Text, AfterValidator(lambda text: normalise_unicode(text).strip())]
NonBlankText = Annotated[TrimmedText, Field(pattern=r"\S")]


class TurnIndex(NamedTuple):
    session_index: int
    turn_index: int


@dataclass(frozen=True)
class Entry:
    """A question with its labels."""

    index: int  # in the conversation's `qa` list
    question: str
    answer: str | None  # None if the correct response is an abstention
    category: str
    evidence: tuple[TurnIndex, ...]
    has_exact_evidence: bool = True  # False if errata say that the cited turns are wrong, and give no others


@dataclass(frozen=True)
class Conversation:
    id: str
    sessions: tuple[Session, ...]
    turn_indices_by_id: Mapping[str, TurnIndex]
    entries: tuple[Entry, ...]
    unresolved_citations: tuple[str, ...]

    def get_question_id(self, entry: Entry) -> str:
        return f"{self.id}/qa{entry.index}"

    def get_speakers(self) -> set[str]:
        return {turn.role for session in self.sessions for turn in session.turns}


class _TurnRecord(LenientModel):
    speaker: NonBlankText
    dia_id: Id
    text: TrimmedText | None
    blip_caption: TrimmedText | None = None

    def build_turn(self) -> NamedTurn:
        text = self.text or ""
        if self.blip_caption:
            text = IMAGE_TEMPLATE.format(text=text, caption=self.blip_caption).lstrip()
        # Retrievers may skip the role "assistant", but both speakers are people.
        return NamedTurn("Assistant" if self.speaker == "assistant" else self.speaker, text)


class _QuestionRecord(LenientModel):
    question: NonBlankText
    category: Annotated[int, Field(ge=1, le=len(CATEGORY_NAMES))]
    answer: TrimmedText | None = None
    adversarial_answer: TrimmedText | None = None
    evidence: TextList | None = None

    @model_validator(mode="after")
    def _validate_answer(self) -> Self:
        if not self.answer and CATEGORY_NAMES[self.category] != "adversarial":
            raise ValueError(f"answer is missing, and a question of category {self.category} needs one")
        return self

    def get_correct_answer(self) -> str | None:
        """An adversarial question's only answer, under either name, is the incorrect one that it tries to elicit."""
        if CATEGORY_NAMES[self.category] != "adversarial":
            return self.answer
        if self.answer and self.adversarial_answer and self.answer != self.adversarial_answer:
            return None if is_refusal(self.answer.lower()) else self.answer
        return None


class _ConversationRecord(LenientModel):
    sample_id: Id | None = None
    conversation: dict[str, Any]
    qa: list[_QuestionRecord]


def _split_turn_ids(citation: str) -> list[str]:
    """Return the normalised ids in `citation`: "D8:6; D9:17" has two, "D:11:26" is D11:26 and "D30:05" is D30:5."""
    turn_ids = [f"D{int(session)}:{int(turn)}" for session, turn in _TURN_ID.findall(citation)]
    return turn_ids or [citation.strip()]


def resolve_citations(
    citations: Iterable[str], turn_indices_by_id: Mapping[str, TurnIndex]
) -> tuple[tuple[TurnIndex, ...], list[str]]:
    """Return the cited turns in order, and the cited ids that no turn has."""
    turn_ids = [turn_id for citation in citations for turn_id in _split_turn_ids(citation) if turn_id]
    evidence = {turn_indices_by_id[turn_id] for turn_id in turn_ids if turn_id in turn_indices_by_id}
    return tuple(sorted(evidence)), [turn_id for turn_id in turn_ids if turn_id not in turn_indices_by_id]


def _parse_sessions(fields: dict[str, Any], location: str) -> list[tuple[datetime, list[_TurnRecord]]]:
    """Return the non-empty sessions in numeric order. The official file has dates for which there is no session."""
    raw_dates: dict[int, Any] = {}
    raw_sessions: dict[int, Any] = {}
    for name, value in normalise_field_names(fields).items():
        if match := _SESSION_KEY.fullmatch(name):
            values_by_number = raw_dates if match[2] else raw_sessions
            if values_by_number.setdefault(int(match[1]), value) != value:
                raise InputError(f"{location}: {name} repeats the number of another session")
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            raise InputError(f"{location}: the list '{name[:80]}' is not named like a session; expected session_N")
    sessions = []
    for number, raw_turns in sorted(raw_sessions.items()):
        if not raw_turns:
            continue
        if not isinstance(raw_turns, list):
            raise InputError(f"{location}: session_{number} is not a list of turns")
        if not raw_dates.get(number):
            raise InputError(f"{location}: session_{number}_date_time is missing")
        try:
            date = parse_date(raw_dates[number])
        except ValueError as error:
            raise InputError(f"{location}: session_{number}_date_time: {error}") from error
        turns = [
            validate_record(_TurnRecord, raw_turn, f"{location}, session_{number}, turn {turn_number}")
            for turn_number, raw_turn in enumerate(raw_turns, 1)
        ]
        sessions.append((date, turns))
    if not sessions:
        raise InputError(f"{location}: conversation has no session_N with turns")
    return sessions


def _build_conversation(record: _ConversationRecord, conversation_id: str, location: str) -> Conversation:
    sessions, turn_indices_by_id = [], {}
    for session_index, (date, turns) in enumerate(_parse_sessions(record.conversation, location)):
        sessions.append(Session(str(session_index), date, tuple(turn.build_turn() for turn in turns)))
        for turn_index, turn in enumerate(turns):
            if (turn_id := _split_turn_ids(turn.dia_id)[0]) in turn_indices_by_id:
                raise InputError(f"{location}: the dia_id '{turn.dia_id[:80]}' is repeated")
            turn_indices_by_id[turn_id] = TurnIndex(session_index, turn_index)
    entries, unresolved_citations = [], []
    for index, question in enumerate(record.qa):
        evidence, unresolved_ids = resolve_citations(question.evidence or (), turn_indices_by_id)
        unresolved_citations += unresolved_ids
        category = CATEGORY_NAMES[question.category]
        entries.append(Entry(index, question.question, question.get_correct_answer(), category, evidence))
    return Conversation(conversation_id, (*sessions,), turn_indices_by_id, (*entries,), (*unresolved_citations,))


@cache_by_file_version
def load_conversations(path: Path) -> tuple[Conversation, ...]:
    conversations: dict[str, Conversation] = {}
    for record_number, (location, raw_record) in enumerate(iter_json_records(path, "expected LoCoMo's JSON array"), 1):
        record = validate_record(_ConversationRecord, raw_record, location)
        if (conversation_id := record.sample_id or str(record_number)) in conversations:
            raise InputError(f"{location}: the sample_id '{conversation_id[:80]}' is repeated")
        conversations[conversation_id] = _build_conversation(record, conversation_id, location)
    return tuple(conversations.values())
