"""Parses a history file or a chat export in one pass, in file order."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from memspan.benchmark.chats.formats import RecordConverter
from memspan.benchmark.chats.sources import iter_source_records, list_source_files
from memspan.benchmark.datasets.dataset import DOCUMENT_ROLE
from memspan.benchmark.datasets.passages import format_heading
from memspan.benchmark.fields import normalise_unicode
from memspan.benchmark.history.messages import REPLY_ROLES, format_speaker, parse_message
from memspan.benchmark.history.notes import SkipCounter
from memspan.benchmark.history.record_types import ACCEPTED_LAYOUT, detect_record_types
from memspan.benchmark.history.records import BaseRecord, DocumentRecord, MessageRecord, QuestionRecord, SessionRecord
from memspan.benchmark.records import validate_record
from memspan.benchmark.spool import Spool
from memspan.errors import InputError
from memspan.events import Turn
from memspan.files import get_file_version, require_file

DEFAULT_HISTORY_ID = "history"
MAX_PAUSE = timedelta(hours=1)  # a thread that resumes after a longer pause continues as a new session
_MAX_CLOCK_SKEW = timedelta(minutes=1)


class LogEntry(NamedTuple):
    """A message or a document."""

    file_index: int
    record_number: int
    spool_index: int
    date: datetime | None
    ids: tuple[str, ...]  # the ids of the entry and of its session
    session_key: str | int | None = None  # equal for the messages of one session
    heading: str | None = None  # None for a message
    session_date: datetime | None = None  # the date of the enclosing session record, until the first pause
    account: str | None = None


class LogQuestion(NamedTuple):
    """A question record that is not yet validated against its history."""

    location: str  # the file and record number, for error messages
    record: QuestionRecord
    file_position: int  # the number of entries that precede it in the file


@dataclass
class LogHistory:
    """The entries of one history, in file order."""

    entries: list[LogEntry] = field(default_factory=list)
    id_counts: Counter[str] = field(default_factory=Counter)  # the sessions, messages and documents with each id
    session_ids: set[str] = field(default_factory=set)
    accounts_by_role: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


class Log:
    def __init__(self, path: Path, source_paths: list[Path]) -> None:
        self.path = path
        self.histories: dict[str, LogHistory] = defaultdict(LogHistory)
        self.questions: list[LogQuestion] = []
        self.entry_count = 0
        self._spool, self._skip_counter, self._record_number = Spool(), SkipCounter(), 0
        converter = RecordConverter(skip_counts := self._skip_counter.counts_by_reason)
        for location, value in iter_source_records(source_paths, ACCEPTED_LAYOUT, skip_counts):
            self._record_number += 1
            if (raw_record := converter.convert_record(value, location)) is not None:
                self._add_record(normalise_unicode(raw_record), location)
        self.notes = self._skip_counter.format_notes(path.name)
        if not (self.histories or self.questions):
            raise InputError("; ".join([f"{path} contains no messages, documents or questions", *self.notes]))
        if len(source_paths) > 1:
            self.notes.append(f"{len(source_paths)} files are read, {source_paths[0].name} to {source_paths[-1].name}")

    def read_turn(self, entry: LogEntry, history: LogHistory) -> Turn:
        """The turn names its account only if several accounts share its role in `history`."""
        # Bypass the spool's cache, which would keep whole documents in memory.
        (turn,) = self._spool.read_turns(entry.spool_index)
        if entry.account and len(history.accounts_by_role[turn.role]) > 1:
            return Turn(turn.role, format_speaker(entry.account) + turn.text)
        return turn

    def _add_record(self, raw_record: dict[str, Any], location: str) -> None:
        unknown_fields = set(raw_record)
        for record_type in detect_record_types(raw_record, location):
            record = validate_record(record_type, raw_record, location)
            unknown_fields &= (record.model_extra or {}).keys()
            match record:
                case SessionRecord():
                    self._add_session(record, location)
                case MessageRecord():
                    unknown_fields &= self._add_message(record)
                case DocumentRecord():
                    self._add_document(record)
                case QuestionRecord():
                    self.questions.append(LogQuestion(location, record, self.entry_count))
        self._skip_counter.add_fields(unknown_fields, self._record_number)

    def _add_session(self, record: SessionRecord, location: str) -> None:
        if not record.messages:
            return
        records: list[BaseRecord] = [record, *record.messages]
        history_ids = sorted({item.history for item in records if item.history}) or [DEFAULT_HISTORY_ID]
        if len(history_ids) > 1:
            raise InputError(f"{location}: history has several values within one session: {', '.join(history_ids[:2])}")
        history, session_key = self.histories[history_ids[0]], self.entry_count
        history.id_counts.update(_filter_ids(*(item.id for item in records)))
        dates = _get_message_dates(record)
        session_date = record.date or dates[0]
        for index, (message, date) in enumerate(zip(record.messages, dates, strict=True)):
            if date and index and abs(date - (dates[index - 1] or date)) > MAX_PAUSE:
                session_date = None
            entry_fields = {"session_key": session_key, "session_date": session_date}
            ids, path_prefix = _filter_ids(record.id, message.id), f"messages.{index}."
            unknown_fields = self._add_turn(history, message, date, ids, path_prefix, **entry_fields)
            self._skip_counter.add_fields(unknown_fields, self._record_number, path_prefix)

    def _add_message(self, record: MessageRecord) -> set[str]:
        """Return the names of the fields that were not read."""
        history = self.histories[record.history or DEFAULT_HISTORY_ID]
        new_session_id = None if record.session in history.session_ids else record.session
        history.id_counts.update(_filter_ids(record.id, new_session_id))
        history.session_ids.update(_filter_ids(record.session))
        ids = _filter_ids(record.id, record.session)
        return self._add_turn(history, record, record.date, ids, "", session_key=record.session)

    def _add_turn(
        self,
        history: LogHistory,
        record: MessageRecord,
        date: datetime | None,
        ids: tuple[str, ...],
        path_prefix: str,
        **entry_fields: Any,
    ) -> set[str]:
        """Return the names of the fields that were not read."""
        message = parse_message(record)
        for skipped_value in message.skipped_values:
            self._skip_counter.add_value(skipped_value, self._record_number, path_prefix)
        self._skip_counter.counts_by_reason.update(message.hidden_names)
        history.accounts_by_role[message.turn.role].update(_filter_ids(message.account))
        self._add_entry(history, message.turn, date, ids, account=message.account, **entry_fields)
        return message.unknown_fields

    def _add_document(self, record: DocumentRecord) -> None:
        history = self.histories[record.history or DEFAULT_HISTORY_ID]
        # A title without text would have no passage to prefix.
        text, title = (record.text, record.title) if record.text.strip() else (record.title or "", None)
        history.id_counts.update(_filter_ids(record.id))
        self._add_entry(
            history, Turn(DOCUMENT_ROLE, text), record.date, _filter_ids(record.id), heading=format_heading(title)
        )

    def _add_entry(
        self, history: LogHistory, turn: Turn, date: datetime | None, ids: tuple[str, ...], **entry_fields: Any
    ) -> None:
        spool_index = self._spool.add_turns([(turn.role, turn.text)])
        history.entries.append(LogEntry(self.entry_count, self._record_number, spool_index, date, ids, **entry_fields))
        self.entry_count += 1


def _get_message_dates(record: SessionRecord) -> list[datetime | None]:
    """Return the date by which each message is sorted: its own, or else that of the preceding message."""
    first_message_date = next((message.date for message in record.messages if message.date), None)
    date = min(filter(None, (record.date, first_message_date)), default=None)
    is_oldest_first = record.messages[0].role not in REPLY_ROLES
    dates = []
    for message in record.messages:
        if date and message.date:
            # A server's clock may date a reply slightly before its prompt.
            is_skewed = is_oldest_first and message.role in REPLY_ROLES and date - message.date <= _MAX_CLOCK_SKEW
            date = max(date, message.date) if is_skewed else message.date
        dates.append(date)
    return dates


def _filter_ids(*ids: str | None) -> tuple[str, ...]:
    """Drop the ids that are None or empty."""
    return tuple(filter(None, ids))


def load_log(name: str | Path) -> Log:
    """Parse a file or an export. The result is cached until one of its files changes."""
    path = Path(name).expanduser()
    source_paths = [require_file(source_path).absolute() for source_path in list_source_files(path)]
    return _load_log_version(path.absolute(), tuple((item, get_file_version(item)) for item in source_paths))


@lru_cache(8)
def _load_log_version(path: Path, file_versions: tuple[tuple[Path, object], ...]) -> Log:
    return Log(path, [source_path for source_path, _ in file_versions])
