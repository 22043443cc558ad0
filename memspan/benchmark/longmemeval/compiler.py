"""Compiles a question's history at any length, from all its evidence sessions and nested filler."""

import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import cache, lru_cache
from itertools import accumulate, cycle
from typing import Literal

from memspan.benchmark.longmemeval.corpus import Corpus, Entry, SessionRef
from memspan.benchmark.longmemeval.screening import FillerScreen
from memspan.events import Session, Turn
from memspan.text.reference_tokenizer import ReferenceTokenizer
from memspan.text.transcript import render

Placement = Literal["spread", "early", "late"]

_START_DATE_OFFSET = timedelta(days=180)  # from the start of a history to its first evidence session


class HistoryCompiler:
    def __init__(self, corpus: Corpus, tokenizer: ReferenceTokenizer) -> None:
        self._corpus, self._tokenizer = corpus, tokenizer
        self._count_body_tokens = cache(
            lambda spool_index, turn_count: self._count_rendered_tokens(
                None, corpus.spool.get_turns(spool_index)[:turn_count]
            )
        )
        self._screen = FillerScreen(corpus)

    def load_session(self, session_ref: SessionRef, session_index: int) -> Session:
        turns = self._corpus.spool.get_turns(session_ref.spool_index)
        return Session(str(session_index), session_ref.date, turns[: session_ref.turn_count])

    def count_tokens(self, session_ref: SessionRef) -> int:
        heading_tokens = self._count_rendered_tokens(session_ref.date, ())
        return heading_tokens + self._count_body_tokens(session_ref.spool_index, session_ref.turn_count)

    def count_evidence_tokens(self, entry: Entry) -> int:
        return sum(self.count_tokens(session_ref) for session_ref in entry.haystack if session_ref.is_evidence)

    def compile_history(self, entry: Entry, length: int, seed: int, placement: Placement) -> list[SessionRef]:
        """The filler order is independent of `length`, so a longer history is a superset of a shorter one."""
        evidence = [session_ref for session_ref in entry.get_sorted_sessions() if session_ref.is_evidence]
        rng = random.Random(f"{seed}/{entry.id}/places")
        # Each session gets a position in [0, 1]. Filler dates are interpolated between the adjacent evidence dates.
        random_positions = sorted(rng.random() for _ in evidence)
        evidence_positions = {
            "spread": random_positions,
            "early": [0.0] * len(evidence),
            "late": [1.0] * len(evidence),
        }[placement]
        evidence_dates = [session_ref.date for session_ref in evidence]
        boundaries = [0.0, *evidence_positions, 1.0]
        boundary_dates = [
            min([*evidence_dates, entry.date]) - _START_DATE_OFFSET,
            *evidence_dates,
            max([*evidence_dates, entry.date]),
        ]
        positioned_sessions = list(zip(evidence_positions, evidence, strict=True))
        token_budget = length - self.count_evidence_tokens(entry)
        for filler in cycle(self._iter_filler(entry, seed)):
            position = rng.random()
            interval = bisect_right(boundaries, position) - 1
            fraction = (position - boundaries[interval]) / (boundaries[interval + 1] - boundaries[interval])
            start_date, end_date = boundary_dates[interval : interval + 2]
            date = start_date + fraction * (end_date - start_date)
            filler = filler._replace(date=max(date.replace(second=0, microsecond=0), start_date))
            if self.count_tokens(filler) > token_budget:
                positioned_sessions += [(position, prefix) for prefix in self._truncate_session(filler, token_budget)]
                break
            token_budget -= self.count_tokens(filler)
            positioned_sessions.append((position, filler))
        return [session_ref for _, session_ref in sorted(positioned_sessions, key=lambda pair: pair[0])]

    def has_enough_filler(self, token_count: int) -> bool:
        """Return whether the file has `token_count` tokens of distinct filler, before screening."""
        return self._has_token_count(self._corpus.filler, token_count)

    def can_fill_history(self, entry: Entry, length: int, seed: int) -> bool:
        """Return whether any filler passes the screen for `entry`, or none is needed at `length`."""
        return self.count_evidence_tokens(entry) >= length or any(self._iter_filler(entry, seed))

    def repeats_filler(self, entry: Entry, length: int, seed: int) -> bool:
        """Return whether the history of `entry` exhausts its screened filler before `length`."""
        return not self._has_token_count(self._iter_filler(entry, seed), length - self.count_evidence_tokens(entry))

    def _has_token_count(self, session_refs: Iterable[SessionRef], token_count: int) -> bool:
        return any(total >= token_count for total in accumulate(map(self.count_tokens, session_refs), initial=0))

    def _truncate_session(self, filler: SessionRef, token_budget: int) -> list[SessionRef]:
        """Return the longest prefix of turns within `token_budget`, if any, so that a history approaches its length."""
        turn_count = 0
        while self.count_tokens(filler._replace(turn_count=turn_count + 1)) <= token_budget:
            turn_count += 1
        return [filler._replace(turn_count=turn_count)] if turn_count else []

    def _iter_filler(self, entry: Entry, seed: int) -> Iterator[SessionRef]:
        rng = random.Random(f"{seed}/{entry.id}/filler")
        entry_filler = [session_ref for session_ref in entry.get_sorted_sessions() if not session_ref.is_evidence]
        yield from rng.sample(entry_filler, len(entry_filler))
        yield from self._screen.iter_borrowed_sessions(entry, rng)

    def _count_rendered_tokens(self, date: datetime | None, turns: tuple[Turn, ...]) -> int:
        return self._tokenizer.count(render(Session("", date, turns)))


get_compiler = lru_cache(4)(HistoryCompiler)
