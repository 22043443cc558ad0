import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from memspan.events import Turn

Key = tuple[Turn, ...]  # the indexed text of an item
Scores = NDArray[np.float64]


class Index(ABC):
    """An append-only index: each key is processed once, when it is added."""

    @abstractmethod
    def add_keys(self, keys: Sequence[Key]) -> None: ...

    @abstractmethod
    def score_queries(self, queries: Sequence[str]) -> Scores:
        """Return a (query, key) matrix. A higher score is more relevant."""

    @abstractmethod
    def get_size_bytes(self) -> int:
        """Return the size of the index in bytes."""


def get_user_turns(key: Key) -> Key:
    """Return the non-assistant turns of `key`, or all its turns if there are none."""
    return tuple(turn for turn in key if turn.role != "assistant") or key


def standardise_scores(scores: Scores) -> Scores:
    """Convert each row to z-scores, so that scores on different scales can be summed."""
    if not scores.size:
        return scores
    deviations = scores - scores.mean(1, keepdims=True)
    standard_deviation = np.sqrt(np.square(deviations).mean(1, keepdims=True))
    deviations /= np.where(standard_deviation > 1e-9, standard_deviation, 1)
    return deviations


class SummedIndex(Index):
    """The weighted sum of several indexes' standardised scores, itself standardised."""

    def __init__(self, *weighted_indexes: tuple[Index, float]) -> None:
        self._weighted_indexes = weighted_indexes

    def add_keys(self, keys: Sequence[Key]) -> None:
        for index, _ in self._weighted_indexes:
            index.add_keys(keys)

    def score_queries(self, queries: Sequence[str]) -> Scores:
        weighted_scores = [
            weight * standardise_scores(index.score_queries(queries)) for index, weight in self._weighted_indexes
        ]
        return standardise_scores(reduce(operator.iadd, weighted_scores))

    def get_size_bytes(self) -> int:
        return sum(index.get_size_bytes() for index, _ in self._weighted_indexes)
