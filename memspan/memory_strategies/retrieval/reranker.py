from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from memspan.inference.costs import CostCounter
from memspan.memory_strategies.retrieval.encoder import BATCH_SIZE, Encoder
from memspan.memory_strategies.retrieval.index import Index, Key, Scores, get_user_turns, standardise_scores
from memspan.specs import option

# Takes a query and the texts of one item's turns, and returns those that the reranker reads.
type TextSelector = Callable[[str, list[str]], list[str]]


class Reranker(Encoder):
    """A cross-encoder that scores the top items' user turns against the question, and adds its logit."""

    depth: Annotated[int, Field(ge=1)] = option(12, "the number of items to rerank")
    weight: Annotated[float, Field(gt=0)] = option(
        0.25, "of a logit, relative to one standard deviation of the retriever"
    )

    part_role: ClassVar[str] = "reranker"
    cache_namespace: ClassVar[str] = "Reranker"

    def get_model_class(self) -> Any:
        from sentence_transformers import CrossEncoder

        return CrossEncoder

    def run_smoke_test(self, model: Any) -> Any:
        return model.predict([("a", "b")], show_progress_bar=False)

    def encode_texts(self, texts: list[str], context: str) -> list[np.ndarray]:
        """`context` is the question."""
        options = {"activation_fn": lambda logits: logits, "batch_size": BATCH_SIZE, "show_progress_bar": False}

        def compute_logits(chunks: list[str]) -> np.ndarray:
            return self.model.predict([(context, chunk) for chunk in chunks], **options).reshape(len(chunks), -1)

        return self.encode_in_chunks(texts, context, compute_logits)


class RerankedIndex(Index):
    def __init__(
        self,
        first_stage_index: Index,
        reranker: Reranker,
        cost_counter: CostCounter,
        select_texts: TextSelector = lambda _, texts: texts,
    ) -> None:
        self._select_texts = select_texts
        self._first_stage_index, self._reranker, self._cost_counter = first_stage_index, reranker, cost_counter
        self._keys: list[Key] = []

    def add_keys(self, keys: Sequence[Key]) -> None:
        self._first_stage_index.add_keys(keys)
        self._keys += keys

    def score_queries(self, queries: Sequence[str]) -> Scores:
        scores = standardise_scores(self._first_stage_index.score_queries(queries))
        for query, row in zip(queries, scores, strict=True):
            top_indices = np.argsort(row, kind="stable")[-self._reranker.depth :]
            texts = [
                self._select_texts(query, [turn.text for turn in get_user_turns(self._keys[key_index])] or [""])
                for key_index in top_indices
            ]
            chunk_logits = iter(
                self._reranker.encode_cached(
                    [text for key_texts in texts for text in key_texts], query, self._cost_counter
                )
            )
            logits = np.array([max([next(chunk_logits)[:, -1].max() for _ in key_texts]) for key_texts in texts])
            row[top_indices] += self._reranker.weight * (logits - logits.min())
        return scores

    def get_size_bytes(self) -> int:
        return self._first_stage_index.get_size_bytes()
