from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from memspan.errors import InputError
from memspan.inference.costs import CostCounter
from memspan.memory_strategies.retrieval.base import RERANK_HELP, Retriever
from memspan.memory_strategies.retrieval.bm25 import Bm25Index
from memspan.memory_strategies.retrieval.dense import Dense, DenseIndex
from memspan.memory_strategies.retrieval.index import Index, Key, Scores, SummedIndex, standardise_scores
from memspan.memory_strategies.retrieval.reranker import RerankedIndex, Reranker
from memspan.specs import option

Weight = Annotated[float, Field(ge=0)]


class Hybrid(Retriever):
    """BM25 and embeddings, reranked; then pseudo-relevance feedback from the top item."""

    dense: Dense = option("dense:sentence-transformers/all-MiniLM-L6-v2", "the embedder", names="retriever")
    rerank: Reranker | None = option("cross-encoder/ms-marco-MiniLM-L6-v2", RERANK_HELP, names="reranker")
    rerank_turns: Annotated[int, Field(ge=1)] = option(3, "the turns of an item that are reranked: the most similar")
    dense_weight: Weight = option(2.0, "relative to 1 for each of the two BM25 scores")
    feedback: Weight = option(0.3, "the weight of similarity to the top item")

    def prepare(self) -> None:
        if not isinstance(self.dense, Dense):
            raise InputError("hybrid's dense= takes a spec such as dense:MODEL")

    def create_index(self, cost_counter: CostCounter) -> Index:
        dense_index = self.dense.create_first_stage_index(cost_counter)
        bm25_indexes = [(Bm25Index(cost_counter, users_only), 1.0) for users_only in (True, False)]
        index: Index = SummedIndex(*bm25_indexes, (dense_index, self.dense_weight))
        if self.rerank:
            index = RerankedIndex(index, self.rerank, cost_counter, self._select_similar_texts)
        return _FeedbackIndex(index, dense_index, self.feedback)

    def _select_similar_texts(self, query: str, texts: list[str]) -> list[str]:
        if len(texts) <= self.rerank_turns:
            return texts
        unused_counter = CostCounter()  # the first stage has computed these embeddings, and was charged for them
        query_vector = self.dense.encode_cached([query], "query", unused_counter)[0].mean(0)
        embeddings = self.dense.encode_cached(texts, "document", unused_counter)
        order = np.argsort([(chunk_vectors @ query_vector).max() for chunk_vectors in embeddings], kind="stable")
        return [texts[text_index] for text_index in order[-self.rerank_turns :]]


class _FeedbackIndex(Index):
    """Pseudo-relevance feedback: evidence sessions tend to share a topic, even with no query term in common."""

    def __init__(self, index: Index, dense_index: DenseIndex, weight: float) -> None:
        self._index, self._dense_index, self._weight = index, dense_index, weight

    def add_keys(self, keys: Sequence[Key]) -> None:
        self._index.add_keys(keys)

    def score_queries(self, queries: Sequence[str]) -> Scores:
        scores, centroids = self._index.score_queries(queries), self._dense_index.compute_centroids()
        for row in scores:
            top_index = np.argsort(row, kind="stable")[-1]
            similarity = (centroids @ centroids[top_index]).astype(np.float64)
            # Clip the top key's self-similarity, which would otherwise dominate the standard deviation.
            similarity[top_index] = np.delete(similarity, top_index).max(initial=-1)
            row += self._weight * standardise_scores(similarity[None])[0]
        return scores

    def get_size_bytes(self) -> int:
        return self._index.get_size_bytes()
