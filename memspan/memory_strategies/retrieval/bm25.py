"""BM25 over an append-only index. Existing libraries would rebuild their index at each checkpoint."""

import time
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memspan.inference.costs import CostCounter
from memspan.memory_strategies.retrieval.base import Retriever
from memspan.memory_strategies.retrieval.index import Index, Key, Scores, SummedIndex, get_user_turns
from memspan.memory_strategies.retrieval.inverted_index import InvertedIndex, Postings
from memspan.specs import option
from memspan.text.terms import count_terms

K1, B = 1.5, 0.75
# The reported size is that of a flat layout. The size of the segments would depend on the checkpoints.
_BYTES_PER_POSTING = 12  # an int64 term and a float32 count
_BYTES_PER_KEY = 16  # an int64 offset and a float64 length


class _TermVector(NamedTuple):
    terms: NDArray[np.int64]
    counts: NDArray[np.float32]
    seconds: float  # charged on cache hits too, so that an arm's cost is independent of execution order


@lru_cache(1 << 15)  # filler sessions recur across histories
def _compute_term_vector(key: Key) -> _TermVector:
    start_time = time.perf_counter()
    term_counts = count_terms(" ".join([turn.text for turn in key]))
    arrays = np.fromiter(map(hash, term_counts), np.int64), np.fromiter(term_counts.values(), np.float32)
    return _TermVector(*arrays, time.perf_counter() - start_time)


class Bm25Index(Index):
    def __init__(self, cost_counter: CostCounter, users_only: bool) -> None:
        self._cost_counter, self._users_only = cost_counter, users_only
        self._inverted_index = InvertedIndex()
        self._key_lengths = array("d")

    def add_keys(self, keys: Sequence[Key]) -> None:
        if not keys:
            return
        with self._cost_counter.measure_wait():
            term_vectors = [_compute_term_vector(get_user_turns(key) if self._users_only else key) for key in keys]
        terms, counts, durations = zip(*term_vectors, strict=True)
        self._cost_counter.add_seconds(sum(durations))
        key_ids = len(self._key_lengths) + np.arange(len(keys), dtype=np.int32)
        self._inverted_index.add_postings(
            Postings(np.concatenate(terms), np.repeat(key_ids, list(map(len, terms))), np.concatenate(counts))
        )
        self._key_lengths.extend(key_counts.sum() for key_counts in counts)

    def score_queries(self, queries: Sequence[str]) -> Scores:
        key_lengths = np.frombuffer(self._key_lengths)
        key_count = len(key_lengths)
        scores = np.zeros((len(queries), key_count))
        if not self._inverted_index.posting_count:
            return scores
        mean_length = key_lengths.mean()
        query_term_counts = [count_terms(query) for query in queries]
        weights_by_term = {}
        for term in set().union(*query_term_counts):
            key_ids, counts = self._inverted_index.get_postings(hash(term))
            idf = np.log1p((key_count - len(key_ids) + 0.5) / (len(key_ids) + 0.5))  # never negative
            length_norms = K1 * (1 - B + B * key_lengths[key_ids] / mean_length)
            weights_by_term[term] = key_ids, idf * counts / (counts + length_norms)
        for row, term_counts in zip(scores, query_term_counts, strict=True):
            for term, query_frequency in term_counts.items():
                key_ids, weights = weights_by_term[term]
                row[key_ids] += query_frequency * weights
        return scores

    def get_size_bytes(self) -> int:
        return _BYTES_PER_POSTING * self._inverted_index.posting_count + _BYTES_PER_KEY * len(self._key_lengths)


class Bm25(Retriever):
    """BM25 on stemmed terms."""

    speakers: Literal["both", "user"] = option("both", "both adds the user's score to the whole item's")

    def create_first_stage_index(self, cost_counter: CostCounter) -> Index:
        user_index = Bm25Index(cost_counter, users_only=True)
        return (
            user_index
            if self.speakers == "user"
            else SummedIndex((user_index, 1), (Bm25Index(cost_counter, users_only=False), 1))
        )
