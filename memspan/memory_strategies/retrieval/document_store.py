"""A history split into items, with an index over them."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from memspan.events import Session, Turn
from memspan.memory_strategies.retrieval.attribution import add_attribution
from memspan.memory_strategies.retrieval.index import Index, Key, Scores

Granularity = Literal["session", "round", "turn"]
_FIRST_RANKING_BATCH_SIZE = 32


@dataclass(frozen=True)
class Item:
    position: int
    session: Session
    indexed_turns: range  # the indices of the session's turns that are indexed
    recalled_turns: range  # the indices of those that the reader receives

    @property
    def key(self) -> Key:
        return self.session.turns[self.indexed_turns.start : self.indexed_turns.stop]


def _iter_turn_ranges(turns: Sequence[Turn], granularity: Granularity) -> Iterator[tuple[range, range]]:
    if granularity == "session":
        yield range(len(turns)), range(len(turns))
        return
    is_reply = [
        turn_index > 0 and turn.role == "assistant" and turns[turn_index - 1].role != "assistant"
        for turn_index, turn in enumerate(turns)
    ]
    for turn_index in range(len(turns)):
        range_with_reply = range(turn_index, turn_index + 1 + any(is_reply[turn_index + 1 : turn_index + 2]))
        if granularity == "turn":
            yield range(turn_index, turn_index + 1), range_with_reply
        elif not is_reply[turn_index]:
            yield range_with_reply, range_with_reply


def _iter_ranked_indices(scores: Scores) -> Iterator[int]:
    """Yield indices by descending score, then descending index. Only as many as are consumed get sorted."""
    yielded_count, batch_size = 0, _FIRST_RANKING_BATCH_SIZE
    while yielded_count < len(scores):
        cutoff = max(len(scores) - batch_size, 0)
        indices = np.flatnonzero(~(scores < np.partition(scores, cutoff)[cutoff]))
        yield from indices[np.argsort(scores[indices], kind="stable")][::-1][yielded_count:]
        yielded_count, batch_size = len(indices), 8 * len(indices)


def _wrap_keys(keys: list[Key]) -> list[list[Key]]:
    return [[key] for key in keys]


class DocumentStore:
    """Indexes items lazily, in batches. `expand_keys` maps each item's key to one or more index keys."""

    def __init__(
        self,
        index: Index,
        granularity: Granularity,
        expand_keys: Callable[[list[Key]], list[list[Key]]] = _wrap_keys,
    ) -> None:
        self.items: list[Item] = []
        self._index, self._granularity, self._expand_keys = index, granularity, expand_keys
        self._key_offsets = array("q")  # the index of each indexed item's first key
        self._key_count = 0

    def add_session(self, session: Session) -> None:
        for indexed_turns, recalled_turns in _iter_turn_ranges(session.turns, self._granularity):
            self.items.append(Item(len(self.items), session, indexed_turns, recalled_turns))

    def rank_items(self, queries: Sequence[str]) -> list[Iterator[Item]]:
        """Return all items for each query by descending score. Ties go to the newest item."""
        self._index_pending_items()
        if not self.items:
            return [iter(()) for _ in queries]
        scores = self._index.score_queries(queries)
        if self._key_count > len(self.items):
            scores = np.maximum.reduceat(scores, self._key_offsets, axis=1)
        return [map(self.items.__getitem__, _iter_ranked_indices(row)) for row in scores]

    def get_index_size(self) -> int:
        self._index_pending_items()
        return self._index.get_size_bytes()

    def _index_pending_items(self) -> None:
        if pending_items := self.items[len(self._key_offsets) :]:
            keys = self._expand_keys([item.key for item in pending_items])
            self._index.add_keys(
                [
                    add_attribution(key, item.session.date)
                    for item, item_keys in zip(pending_items, keys, strict=True)
                    for key in item_keys
                ]
            )
            for item_keys in keys:
                self._key_offsets.append(self._key_count)
                self._key_count += len(item_keys)
