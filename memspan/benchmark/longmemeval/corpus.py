"""Reads and validates a LongMemEval file in one pass."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from memspan.benchmark.fields import Date, Id, LenientModel, Message, Text
from memspan.benchmark.records import iter_json_records, validate_record
from memspan.benchmark.spool import Spool
from memspan.episodes import Gold
from memspan.errors import InputError
from memspan.files import cache_by_file_version, download_hub_file, require_file

HUB_REPOSITORY = "xiaowu0162/longmemeval-cleaned"
HUB_REVISION = "98d7416c24c778c2fee6e6f3006e7a073259d48f"
HUB_FILES = {
    "oracle": "longmemeval_oracle.json",
    "s": "longmemeval_s_cleaned.json",
    "m": "longmemeval_m_cleaned.json",
}


class _Record(LenientModel):
    question_id: Id
    question_type: Annotated[str, AfterValidator(lambda name: name.strip().lower())]
    question: Annotated[Text, Field(pattern=r"\S")]
    answer: Text
    question_date: Date
    answer_session_ids: list[Id]
    haystack_session_ids: list[Id]
    haystack_dates: list[Date]
    haystack_sessions: list[list[Message]]

    @model_validator(mode="after")
    def _validate_list_lengths(self) -> Self:
        list_lengths = {
            name: len(getattr(self, name)) for name in type(self).model_fields if name.startswith("haystack")
        }
        if len(set(list_lengths.values())) > 1:
            raise ValueError(
                "its lists differ in length: "
                + ", ".join(f"{field_name} has {length}" for field_name, length in list_lengths.items())
            )
        return self


class SessionRef(NamedTuple):
    """A reference to a spooled session, with its metadata in one question's history."""

    date: datetime
    id: str  # the data set's session id, which reveals whether it is evidence
    spool_index: int
    is_evidence: bool = False
    answer_turn_indices: tuple[int, ...] = ()  # the indices of the turns with `has_answer`
    turn_count: int | None = None  # the number of leading turns to use; None for all


@dataclass(frozen=True)
class Entry:
    id: str
    question_type: str
    question: str
    answer: str
    date: datetime
    evidence_ids: tuple[str, ...]
    haystack: tuple[SessionRef, ...]  # in the file's order

    @property
    def unanswerable(self) -> bool:
        return self.id.endswith("_abs")

    @property
    def lacks_evidence(self) -> bool:
        return not self.unanswerable and sum(session_ref.is_evidence for session_ref in self.haystack) < len(
            {*self.evidence_ids}
        )

    @property
    def gold(self) -> Gold:
        return Gold(self.answer, self.question_type, unanswerable=self.unanswerable)

    def get_sorted_sessions(self) -> list[SessionRef]:
        return sorted(self.haystack, key=lambda session_ref: session_ref.date)


class Corpus:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.spool = Spool()
        self.entries: dict[str, Entry] = {}
        for location, raw_record in iter_json_records(path):
            if isinstance(raw_record, dict) and "question_id" in raw_record:
                location += f" (question {str(raw_record['question_id'])[:80]})"
            record = validate_record(_Record, raw_record, location)
            if record.question_id in self.entries:
                raise InputError(f"{location}: this question id is repeated")
            self.entries[record.question_id] = self._build_entry(record)

    @cached_property
    def checksum(self) -> str:
        """A hash of the parsed content, so that another encoding of the same data resumes the same run."""
        digest = hashlib.sha256(self.spool.compute_checksum())
        for entry in self.entries.values():
            digest.update(_serialise_entry(entry).encode(errors="replace"))
        return digest.hexdigest()

    @cached_property
    def filler(self) -> list[SessionRef]:
        """The distinct sessions that are not evidence for any question."""
        session_refs = [session_ref for entry in self.entries.values() for session_ref in entry.haystack]
        evidence_spool_indices = {session_ref.spool_index for session_ref in session_refs if session_ref.is_evidence}
        return list(
            {
                session_ref.spool_index: session_ref
                for session_ref in session_refs
                if session_ref.spool_index not in evidence_spool_indices
            }.values()
        )

    def iter_raw_records(self, entries: Sequence[Entry]) -> Iterator[dict[str, Any]]:
        """Re-read the file and yield the raw records of `entries`, in file order."""
        question_ids = {entry.id for entry in entries}
        return (
            raw_record
            for (_, raw_record), question_id in zip(iter_json_records(self.path), self.entries, strict=True)
            if question_id in question_ids
        )

    def _build_entry(self, record: _Record) -> Entry:
        haystack = []
        for session_id, date, messages in zip(
            record.haystack_session_ids, record.haystack_dates, record.haystack_sessions, strict=True
        ):
            answer_turn_indices = tuple(
                [turn_index for turn_index, message in enumerate(messages) if message.has_answer]
            )
            spool_index = self.spool.add_turns([(message.role, message.content) for message in messages])
            haystack.append(
                SessionRef(
                    date,
                    session_id,
                    spool_index,
                    bool(answer_turn_indices) or session_id in record.answer_session_ids,
                    answer_turn_indices,
                )
            )
        return Entry(
            record.question_id,
            record.question_type,
            record.question,
            record.answer,
            record.question_date,
            tuple(record.answer_session_ids),
            tuple(haystack),
        )


def _serialise_entry(entry: Entry) -> str:
    """Return the checksum input for `entry`. Stored task keys depend on this exact text, labels included."""
    sessions = [
        f"Placed(date={session_ref.date!r}, id={session_ref.id!r}, text={session_ref.spool_index}, "
        f"is_evidence={session_ref.is_evidence}, flagged={session_ref.answer_turn_indices}, "
        f"turns={session_ref.turn_count})"
        for session_ref in entry.haystack
    ]
    haystack = ", ".join(sessions) + ("," if len(sessions) == 1 else "")
    return (
        f"Entry(id={entry.id!r}, question_type={entry.question_type!r}, question={entry.question!r}, "
        f"answer={entry.answer!r}, date={entry.date!r}, evidence_ids={entry.evidence_ids!r}, haystack=({haystack}))"
    )


def resolve_data_path(name: str) -> Path:
    if name.lower() in HUB_FILES:
        return download_hub_file(HUB_REPOSITORY, HUB_FILES[name.lower()], dataset=True, revision=HUB_REVISION)
    return require_file(name)


open_corpus = cache_by_file_version(Corpus)
