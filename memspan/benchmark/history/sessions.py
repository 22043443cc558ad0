"""Groups messages into sessions, and splits documents into sessions."""

from collections.abc import Iterable, Iterator, Set
from datetime import datetime

from memspan.benchmark.datasets.dataset import DatasetHistory, TextMapping
from memspan.benchmark.history.log import MAX_PAUSE, LogEntry
from memspan.benchmark.history.messages import REPLY_ROLES
from memspan.events import Turn

# Without this limit, a log saved as one list would be a single `rag` item that exceeds the reader's window.
_SESSION_SPLIT_CHARACTERS = 16_000


def add_sessions(
    entries: Iterable[tuple[LogEntry, Turn]], boundaries: Set[int], history: DatasetHistory
) -> Iterator[tuple[str, list[TextMapping], int]]:
    """Append `entries` to `history`, starting a new session at each entry index in `boundaries`.

    Yield, for each entry, its text, the mappings of that text, and the session count after the entry's session.
    """
    previous_date = datetime.min
    for group in _group_entries(entries, boundaries):
        first_entry, turns = group[0][0], [turn for _, turn in group]
        date = _get_session_date([entry for entry, _ in group], previous_date)
        previous_date = date or previous_date
        if first_entry.heading is not None:
            mappings = history.add_document(turns[0].text, date, first_entry.heading)
            yield turns[0].text, mappings, len(history)
            continue
        spans = history.add_session([(turn.role, turn.text) for turn in turns], date)
        for turn, span in zip(turns, spans, strict=True):
            yield turn.text, [TextMapping(0, span)], len(history)


def _get_session_date(entries: list[LogEntry], previous_date: datetime) -> datetime | None:
    """Return the session record's date, unless it is on another day than the entries or precedes `previous_date`."""
    date, record_date = next((entry.date for entry in entries if entry.date), None), entries[0].session_date
    if date and record_date and record_date.date() == date.date() and record_date >= previous_date:
        return record_date
    return date


def _group_entries(
    entries: Iterable[tuple[LogEntry, Turn]], boundaries: Set[int]
) -> Iterator[list[tuple[LogEntry, Turn]]]:
    group: list[tuple[LogEntry, Turn]] = []
    dates: list[datetime] = []
    character_count = 0
    for index, (entry, turn) in enumerate(entries):
        if group and (
            index in boundaries
            or _needs_new_date(dates, entry.date, turn)
            or not _is_same_session(*group[-1], entry, turn, character_count)
        ):
            yield group
            group, dates, character_count = [], [], 0
        group.append((entry, turn))
        dates += [entry.date] if entry.date else []
        character_count += len(turn.text)
    yield group


def _needs_new_date(group_dates: list[datetime], date: datetime | None, turn: Turn) -> bool:
    """Return whether a session's single date would misdate `turn`: after a pause, or on a later day."""
    if not (date and group_dates):
        return False
    is_later_day = date.date() != group_dates[0].date() and date - group_dates[0] > MAX_PAUSE
    return date - group_dates[-1] > MAX_PAUSE or (is_later_day and turn.role not in REPLY_ROLES)


def _is_same_session(
    previous_entry: LogEntry, previous_turn: Turn, entry: LogEntry, turn: Turn, character_count: int
) -> bool:
    has_document = previous_entry.heading is not None or entry.heading is not None
    if has_document or entry.session_key != previous_entry.session_key:
        return False
    if turn.role in REPLY_ROLES or previous_turn.role == "system":
        return True
    return entry.session_key is not None and character_count < _SESSION_SPLIT_CHARACTERS
