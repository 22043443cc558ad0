"""Lists the borrowed sentences that are most likely to change an answer: `python -m perf.filler_clashes FILE [ID...]`.

The search shares no code with the filler screen. It covers every user sentence of every borrowed session at 1M tokens,
first by mean token embedding and then with the whole encoder. Read the output to label each history.
"""

import hashlib
import re
import sys
from functools import cache

import numpy as np
from sentence_transformers import SentenceTransformer

from memspan.benchmark.longmemeval.task import QuestionEpisode, build_task
from memspan.episodes import Scope

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH = 1 << 20
QUESTION_COUNT = 40
CANDIDATE_COUNT = 150
HIT_COUNT = 5
SIMULATED_USER_ID = re.compile(r"[0-9a-f]{8}(_abs)?(_\d+)?")


def main(path: str, *question_ids: str) -> None:
    task, encoder = build_task(f"longmemeval:{path}"), SentenceTransformer(ENCODER, device="cpu")
    token_embeddings = encoder[0].auto_model.get_input_embeddings().weight.detach().numpy()

    def embed_tokens(texts: list[str]) -> np.ndarray:
        token_ids = encoder.tokenizer(texts, add_special_tokens=False, truncation=True)["input_ids"]
        sums = np.array([token_embeddings[ids].sum(axis=0) for ids in token_ids])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)

    @cache
    def embed_session(spool_index: int, turn_count: int | None) -> list[tuple[str, np.ndarray]]:
        turns = task.corpus.spool.get_turns(spool_index)[:turn_count]
        sentences = [text for turn in turns if turn.role == "user" for text in re.split(r"(?<=[.!?])\s+", turn.text)]
        return list(zip(sentences, embed_tokens(sentences), strict=True)) if sentences else []

    hash_order = sorted(task.corpus.entries, key=lambda question_id: hashlib.sha256(question_id.encode()).digest()[1:])
    simulated_user_shares = []
    for question_id in question_ids or hash_order[:QUESTION_COUNT]:
        episode = QuestionEpisode(question_id, question_id, LENGTH, task, LENGTH, Scope())
        entry = episode.entry
        haystack_indices = {session_ref.spool_index for session_ref in entry.haystack}
        borrowed = [ref for ref, _ in episode.build_history() if ref.spool_index not in haystack_indices]
        simulated_user_shares.append(np.mean([bool(SIMULATED_USER_ID.fullmatch(ref.id)) for ref in borrowed]))
        embeddings = dict(pair for ref in borrowed for pair in embed_session(ref.spool_index, ref.turn_count))
        sentences, queries = list(embeddings), [entry.question, f"{entry.question} {entry.answer}"]
        token_scores = (np.array(list(embeddings.values())) @ embed_tokens(queries).T).max(axis=1)
        candidates = [sentences[index] for index in np.argsort(-token_scores)[:CANDIDATE_COUNT]]
        scores = encoder.similarity(encoder.encode(candidates), encoder.encode(queries)).numpy().max(axis=1)
        print(f"{question_id}: {entry.question} -> {entry.answer[:100]}")
        for index in np.argsort(-scores)[:HIT_COUNT]:
            print(f"  {scores[index]:.2f} {' '.join(candidates[index].split())[:240]}", flush=True)
    print(f"{np.mean(simulated_user_shares):.0%} of the borrowed sessions are by simulated users")


if __name__ == "__main__":
    main(*sys.argv[1:])
