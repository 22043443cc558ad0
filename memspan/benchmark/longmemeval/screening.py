"""Decides which sessions of other questions can be borrowed as filler without changing a question's answer."""

import random
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import batched, pairwise

import numpy as np
from numpy.typing import NDArray

from memspan.benchmark.longmemeval.corpus import Corpus, Entry, SessionRef
from memspan.events import Turn
from memspan.text.terms import count_terms

MIN_PERSONAL_SESSIONS = 1000  # with fewer, term co-occurrence cannot show that a statement is unrelated
_KEPT_FRACTION = 1 / 3  # of the personal sessions
_STRATUM_SIZE = 300  # sessions
_FEEDBACK_STATEMENT_COUNT = 100
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])\s|\n")
_FIRST_PERSON_PATTERN = re.compile(
    r"\b(?:i|im|ive|my|mine|myself|we|our|ours|(?<!tell )(?<!give )(?<!show )(?:me|us))\b", re.IGNORECASE
)


class FillerScreen:
    """A *statement* is a user's sentence in the first person, and a *personal* session is one that has any.

    A statement can change an answer without sharing a term with the question. So a personal session is excluded
    unless it is among the least related ones. Other sessions are kept even on the question's topic, as distractors.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    def iter_borrowed_sessions(self, entry: Entry, rng: random.Random) -> Iterator[SessionRef]:
        """Yield the sessions that pass the screen for `entry`, in a random order."""
        filler, index = self._corpus.filler, self._statement_index
        # Scaling the keys keeps the file's ratio of personal to other sessions, until the personal ones are exhausted.
        sort_keys = {position: rng.random() * _KEPT_FRACTION for position in self._select_unrelated_sessions(entry)}
        sort_keys |= {position: rng.random() for position, count in enumerate(index.statement_counts) if not count}
        used_spool_indices = {session_ref.spool_index for session_ref in entry.haystack}
        scenario_ids = {_parse_scenario_id(session_id) for session_id in entry.evidence_ids}
        for position in sorted(sort_keys, key=sort_keys.__getitem__):
            session_ref = filler[position]
            if (
                session_ref.spool_index not in used_spool_indices
                and _parse_scenario_id(session_ref.id) not in scenario_ids
                and not _contains_answer(self._corpus.spool.get_turns(session_ref.spool_index), entry)
            ):
                yield session_ref

    @cached_property
    def _statement_index(self) -> "_StatementIndex":
        spool = self._corpus.spool
        return _StatementIndex(spool.read_turns(session_ref.spool_index) for session_ref in self._corpus.filler)

    def _select_unrelated_sessions(self, entry: Entry) -> list[int]:
        """Return the positions in `Corpus.filler` of the personal sessions that are least related to `entry`."""
        counts = self._statement_index.statement_counts
        # Sessions compete only with those that have about as many statements. Otherwise the most personal ones
        # would all be excluded, and a memory could recognise the evidence by how much it says about the user.
        positions = sorted((position for position, count in enumerate(counts) if count), key=counts.__getitem__)
        if len(positions) < MIN_PERSONAL_SESSIONS:
            return []
        evidence_texts = [
            turn.text
            for session_ref in entry.haystack
            if session_ref.is_evidence
            for turn_index, turn in enumerate(self._corpus.spool.get_turns(session_ref.spool_index))
            if turn_index in session_ref.answer_turn_indices
            or (not session_ref.answer_turn_indices and turn.role == "user")
        ]
        scores = self._statement_index.score_sessions([f"{entry.question} {entry.answer}", " ".join(evidence_texts)])
        return [
            position
            for stratum in batched(positions, _STRATUM_SIZE)
            for position in sorted(stratum, key=scores.__getitem__)[: int(len(stratum) * _KEPT_FRACTION)]
        ]


class _StatementIndex:
    """Unit-length idf vectors of the statements in a list of sessions."""

    def __init__(self, sessions: Iterable[tuple[Turn, ...]]) -> None:
        from scipy.sparse import csr_array, diags_array

        self.statement_counts: list[int] = []
        self._term_ids: dict[str, int] = {}
        term_ids, row_offsets = [], [0]
        for turns in sessions:
            statements = [
                sentence
                for turn in turns
                if turn.role == "user"
                for sentence in _SENTENCE_BOUNDARY.split(turn.text)
                if _FIRST_PERSON_PATTERN.search(sentence)
            ]
            self.statement_counts.append(len(statements))
            for statement in statements:
                term_ids += [self._term_ids.setdefault(term, len(self._term_ids)) for term in count_terms(statement)]
                row_offsets.append(len(term_ids))
        columns, shape = np.array(term_ids, dtype=np.int64), (len(row_offsets) - 1, len(self._term_ids))
        self._idf = np.log(len(row_offsets) / np.bincount(columns))
        vectors = csr_array((self._idf[columns], columns, row_offsets), shape=shape)
        self._vectors = diags_array(1 / np.sqrt(vectors.power(2).sum(axis=1)).clip(1e-9)) @ vectors

    def score_sessions(self, queries: Iterable[str]) -> list[float]:
        """Return each session's greatest similarity between one of its statements and the expanded `queries`.

        Pseudo-relevance feedback adds the terms that occur with a query's terms, such as a product's brand names.
        """
        expanded_query = np.zeros(len(self._term_ids))
        for query in queries:
            query_vector = np.zeros(len(self._term_ids))
            query_vector[[self._term_ids[term] for term in count_terms(query) if term in self._term_ids]] = 1
            query_vector = _normalise_vector(query_vector * self._idf)
            weights = self._compute_similarities(query_vector)
            weights[np.argsort(-weights, kind="stable")[_FEEDBACK_STATEMENT_COUNT:]] = 0
            expanded_query += query_vector + _normalise_vector(weights @ self._vectors)
        similarities = self._compute_similarities(expanded_query).tolist()
        session_offsets = np.cumsum([0, *self.statement_counts]).tolist()
        return [max(similarities[start:end], default=0.0) for start, end in pairwise(session_offsets)]

    def _compute_similarities(self, vector: NDArray[np.float64]) -> NDArray[np.float64]:
        """Round the similarities, so that their order does not depend on a platform's floating-point error."""
        return np.asarray(self._vectors @ vector).round(9)


def _normalise_vector(vector: NDArray[np.float64]) -> NDArray[np.float64]:
    return vector / (float(np.linalg.norm(vector)) or 1.0)


def _contains_answer(turns: tuple[Turn, ...], entry: Entry) -> bool:
    """Return whether a sentence of either speaker has `entry.answer` and two terms of `entry.question`."""
    answer = entry.answer.lower().strip(" .")
    texts = [text for turn in turns if answer in (text := turn.text.lower())]
    if not texts:
        return False
    answer_pattern, question_terms = re.compile(rf"(?<!\w){re.escape(answer)}(?!\w)"), set(count_terms(entry.question))
    return any(
        len(question_terms & count_terms(sentence).keys()) >= min(2, len(question_terms))
        for text in texts
        for sentence in _SENTENCE_BOUNDARY.split(text)
        if answer in sentence and answer_pattern.search(sentence)
    )


def _parse_scenario_id(session_id: str) -> str:
    """`answer_39900a0a_1` and the filler `39900a0a_2` were generated from the same synthetic facts, `39900a0a`."""
    match = re.fullmatch(r"(?:answer_)?([0-9a-f]{8})(?:_abs)?(?:_\d+)?", session_id)
    return match[1] if match else session_id
