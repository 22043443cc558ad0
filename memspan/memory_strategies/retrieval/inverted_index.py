"""An append-only inverted index, stored as immutable segments that are merged logarithmically."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MERGE_RATIO = 2  # each segment has more than this many times the postings of the next one


class Postings(NamedTuple):
    """Parallel arrays, with one element for each (term, document) pair."""

    terms: NDArray[np.int64]
    document_ids: NDArray[np.int32]
    counts: NDArray[np.float32]


class _Segment:
    """Postings grouped by term, in compressed sparse row (CSR) format."""

    def __init__(self, batches: Sequence[Postings]) -> None:
        terms, document_ids, counts = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
        order = np.argsort(terms)
        terms, self._document_ids, self._counts = terms[order], document_ids[order], counts[order]
        self._offsets = np.concatenate([[0], np.flatnonzero(terms[1:] != terms[:-1]) + 1, [len(terms)]])
        self._vocabulary = terms[self._offsets[:-1]]

    def __len__(self) -> int:
        return len(self._counts)

    def get_postings(self, term: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        # The two searches give the same offset, and so an empty slice, if `term` is absent.
        start = self._offsets[self._vocabulary.searchsorted(term, side="left")]
        stop = self._offsets[self._vocabulary.searchsorted(term, side="right")]
        return self._document_ids[start:stop], self._counts[start:stop]

    def expand_postings(self) -> Postings:
        return Postings(np.repeat(self._vocabulary, np.diff(self._offsets)), self._document_ids, self._counts)


class InvertedIndex:
    """With n postings there are O(log n) segments, and each posting is merged O(log n) times, amortised."""

    def __init__(self) -> None:
        self.posting_count = 0
        self._segments: list[_Segment] = []

    def add_postings(self, postings: Postings) -> None:
        batches, merged_count = [postings], len(postings.terms)
        if not merged_count:
            return
        self.posting_count += merged_count
        while self._segments and len(self._segments[-1]) <= _MERGE_RATIO * merged_count:
            segment = self._segments.pop()
            batches.append(segment.expand_postings())
            merged_count += len(segment)
        self._segments.append(_Segment(batches))

    def get_postings(self, term: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Return the ids of the documents that contain `term`, in no fixed order, and its count in each.

        The index must not be empty.
        """
        document_ids, counts = zip(*(segment.get_postings(term) for segment in self._segments), strict=True)
        return np.concatenate(document_ids), np.concatenate(counts)
