"""Cross-validates `hybrid`'s three weights by question: `python -m perf.hybrid_weights LONGMEMEVAL_FILE`."""

import sys
import zlib
from itertools import product

import numpy as np

from memspan.benchmark.longmemeval.profiles import PROFILES
from memspan.benchmark.longmemeval.retrieval import evaluate_retrieval
from memspan.benchmark.longmemeval.task import build_task
from memspan.inference.journal import Journal
from memspan.memory_strategies.retrieval.search import Search
from memspan.specs import Builder

FOLD_COUNT = 5
WEIGHT_GRID = list(product((2, 3), (0.125, 0.25), (0.3, 0.6)))
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def main(path: str) -> None:
    corpus, builder, recalls = build_task(f"longmemeval:{path}").corpus, Builder(), []
    entries = [entry for entry in corpus.entries.values() if not entry.unanswerable]
    for dense_weight, rerank_weight, feedback_weight in WEIGHT_GRID:
        spec = (
            f"hybrid,dense_weight={dense_weight},feedback={feedback_weight},rerank=[{RERANKER},weight={rerank_weight}]"
        )
        results = evaluate_retrieval(
            corpus,
            entries,
            Search(retriever=builder.build_and_prepare("retriever", spec)),
            PROFILES["standard"],
            Journal(),
        )
        recalls.append([result.metrics["session"]["recall_all@5"] for result in results])
        print(f"{np.mean(recalls[-1]):.3f}  {spec}", flush=True)

    recall_matrix, held_out_recall_sum = np.array(recalls), 0.0
    folds = np.array([zlib.crc32(entry.id.encode()) % FOLD_COUNT for entry in entries])
    for fold in range(FOLD_COUNT):
        training_recalls = recall_matrix[:, folds != fold].mean(1)
        held_out_recall_sum += recall_matrix[training_recalls == training_recalls.max()][:, folds == fold].mean(0).sum()
    print(f"{held_out_recall_sum / len(entries):.3f}  recall_all@5 on held-out folds, n = {len(entries)}")


if __name__ == "__main__":
    main(sys.argv[1])
