from typing import ClassVar

from memspan.inference.costs import CostCounter
from memspan.memory_strategies.retrieval.index import Index
from memspan.memory_strategies.retrieval.reranker import RerankedIndex, Reranker
from memspan.specs import Component, option

RERANK_HELP = "a cross-encoder model, or none"


class Retriever(Component):
    rerank: Reranker | None = option(None, RERANK_HELP, names="reranker")

    part_role: ClassVar[str] = "retriever"

    def create_first_stage_index(self, cost_counter: CostCounter) -> Index:
        """Return an empty index without reranking. On a cache hit it must charge `cost_counter` the original cost."""
        raise NotImplementedError

    def create_index(self, cost_counter: CostCounter) -> Index:
        index = self.create_first_stage_index(cost_counter)
        return RerankedIndex(index, self.rerank, cost_counter) if self.rerank else index
