import json

import bm25s
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from memspan import Turn
from memspan.conformance import STRATEGY_CHECKS
from memspan.files import compute_digest
from memspan.inference.costs import CostCounter
from memspan.memory_strategies.retrieval.bm25 import Bm25Index
from memspan.memory_strategies.retrieval.dense import Dense
from memspan.memory_strategies.retrieval.document_store import _iter_ranked_indices
from memspan.memory_strategies.retrieval.inverted_index import InvertedIndex, Postings
from memspan.memory_strategies.retrieval.reranker import Reranker
from memspan.specs import Builder
from memspan.text.terms import count_terms
from tests.scripted import PROMPT_HASH_MODEL
from tests.tiny_models import generate_small_talk

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def make_keys(*texts):
    return [(Turn("user", text),) for text in texts]


def score_texts(retriever, texts, query):
    index = Builder().build_and_prepare("retriever", retriever).create_index(CostCounter())
    index.add_keys(make_keys(*texts))
    return index.score_queries([query])[0]


@given(st.integers(0, 99), st.integers(1, 30))
def test_incremental_bm25_matches_bm25s(seed, split_index):
    query, *texts = [" ".join(generate_small_talk(3, f"{seed}/{text_index}")) for text_index in range(33)]
    actual_index, reference_index = Bm25Index(CostCounter(), users_only=False), bm25s.BM25(method="lucene")
    actual_index.add_keys(make_keys(*texts[:split_index]))
    actual_index.add_keys(make_keys(*texts[split_index:]))
    reference_index.index([list(count_terms(text).elements()) for text in texts], show_progress=False)
    assert actual_index.score_queries([query])[0] == pytest.approx(
        reference_index.get_scores(list(count_terms(query).elements())), abs=1e-4
    )


@given(st.lists(st.lists(st.text("xyz ", max_size=12), max_size=6), max_size=12), st.text("xyz ", max_size=12))
def test_bm25_scores_and_size_are_independent_of_batching(batches, query):
    texts = [text for batch in batches for text in batch]
    incremental_index, bulk_index = (Bm25Index(CostCounter(), users_only=False) for _ in range(2))
    for batch in batches:
        incremental_index.add_keys(make_keys(*batch))
    bulk_index.add_keys(make_keys(*texts))
    assert np.array_equal(incremental_index.score_queries([query]), bulk_index.score_queries([query]))
    expected_size = sum(16 + 12 * len(count_terms(text)) for text in texts)
    assert incremental_index.get_size_bytes() == bulk_index.get_size_bytes() == expected_size


@pytest.mark.parametrize("batch_sizes", [[3] * 512, range(1, 513), range(512, 0, -1)])
def test_inverted_index_sorting_work_is_not_quadratic(monkeypatch, batch_sizes):
    index, sort_sizes, argsort = InvertedIndex(), [], np.argsort
    monkeypatch.setattr(np, "argsort", lambda terms: sort_sizes.append(len(terms)) or argsort(terms))
    for document_id, batch_size in enumerate(batch_sizes):
        document_ids = np.full(batch_size, document_id, np.int32)
        index.add_postings(Postings(np.arange(batch_size), document_ids, np.ones(batch_size, np.float32)))
    assert sum(batch_sizes) <= sum(sort_sizes) <= 2 * np.log2(len(batch_sizes)) * sum(batch_sizes)
    assert sorted(index.get_postings(0)[0]) == list(range(len(batch_sizes)))


@pytest.mark.parametrize(
    ("query", "texts"),
    [
        ("kayaks", ["a Kayak", "soup"]),
        ("room 7", ["room 7", "room 8"]),
        ("not ripe", ["not ripe", "ripe"]),
        ("猫", ["我的猫很好", "我的狗"]),
    ],
)
def test_bm25_ranks_match_first_in_two_document_corpus(query, texts):
    match_score, distractor_score = score_texts("bm25", texts, query)
    assert match_score > distractor_score


@pytest.mark.hub
@pytest.mark.parametrize("retriever", [f"dense:{MINILM}", "dense:intfloat/e5-small-v2", "hybrid"])
def test_dense_retrieval_finds_fact_at_end_of_long_turn(retriever):
    filler_text = " ".join(generate_small_talk(300))
    actual_scores = score_texts(
        retriever,
        [filler_text, f"{filler_text} {'My cat sees the vet about her paw. ' * 12}", "Soup."],
        "Which pet is ill?",
    )
    assert actual_scores.argmax() == 1


@pytest.mark.hub
def test_e5_uses_prompts_and_caches_embeddings_across_runs(monkeypatch):
    from sentence_transformers import SentenceTransformer

    texts, query = ["I row a kayak.", "Soup is warm."], "Which boat?"
    reference_model = SentenceTransformer("intfloat/e5-small-v2", device="cpu")
    expected = reference_model.encode([f"passage: {text}" for text in texts]) @ reference_model.encode(
        f"query: {query}"
    )
    assert score_texts("dense:intfloat/e5-small-v2", texts, query) == pytest.approx(expected, abs=1e-4)
    monkeypatch.setattr(Dense, "get_model_class", None)
    assert score_texts("dense:intfloat/e5-small-v2", texts[::-1], query) == pytest.approx(expected[::-1], abs=1e-4)


@pytest.mark.parametrize(
    ("encoder_class", "namespace", "prompts"), [(Dense, "Dense", [None, None]), (Reranker, "Reranker", [])]
)
def test_embedding_cache_key_is_independent_of_class_name(tmp_path, monkeypatch, encoder_class, namespace, prompts):
    class RenamedEncoder(encoder_class):
        __module__ = encoder_class.__module__  # a plug-in's cache key covers its source instead

        def fingerprint(self):
            return {"revision": "1"}

    monkeypatch.setenv("MEMSPAN_CACHE", str(tmp_path))
    RenamedEncoder(target="model").encode_cached([], "query", CostCounter())
    expected_key = compute_digest([namespace, {"revision": "1"}, 512, *prompts])
    assert [path.name for path in tmp_path.glob("*.sqlite")] == [f"embeddings-{expected_key}.sqlite"]


def test_contriever_uses_masked_mean_and_dot_product(tmp_path):
    import torch
    from transformers import BertConfig, BertModel

    from tests.tiny_models import VOCABULARY_SIZE, make_tiny_tokenizer

    torch.manual_seed(0)
    tokenizer = make_tiny_tokenizer(template=None)
    tokenizer.pad_token = "<|endoftext|>"
    model = BertModel(
        BertConfig(vocab_size=VOCABULARY_SIZE, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    ).eval()
    model.save_pretrained(tmp_path / "contriever")
    tokenizer.save_pretrained(tmp_path / "contriever")
    query, *texts = ["Which boat?", "A kayak.", "Soup is warm on a winter evening."]
    query_vector, *text_vectors = (
        model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0].mean(0).detach() for text in (query, *texts)
    )
    assert score_texts(f"dense:{tmp_path / 'contriever'}", texts, query) == pytest.approx(
        [float(query_vector @ vector) for vector in text_vectors], abs=1e-4
    )


@pytest.mark.parametrize("granularity", ["session", "turn"])
def test_official_profile_matches_official_script(run_cli, reference_data, granularity):
    data_directory = reference_data / "longmemeval"
    expected = json.loads((data_directory / "official_bm25_s_dev.json").read_text())[granularity]
    task = f"longmemeval:{data_directory / 'longmemeval_s_dev.json.gz'}"
    _, stdout, _ = run_cli(
        "retrieve", "--task", task, "--profile", "official", "--granularity", granularity, "--json", "--out", "log"
    )
    means = json.loads(stdout)
    assert means["questions"] == expected["questions"]
    with open("log") as log_file:  # noqa: PTH123
        logged_metrics = [
            (row["question_id"], row["retrieval_results"]["metrics"]) for row in map(json.loads, log_file)
        ]
    answerable_metrics = [metrics for question_id, metrics in logged_metrics if not question_id.endswith("_abs")]
    for level, expected_means in expected["mean"].items():
        for name in (name for name in expected_means if int(name.partition("@")[2]) <= 10):
            if level == granularity:
                assert means[name.replace("ndcg_any", "ndcg")] == pytest.approx(expected_means[name], abs=0.005)
            if not name.startswith("recall_all"):  # a question with no gold adds nothing to these sums
                assert sum(metrics[level][name] for metrics in answerable_metrics) / means[
                    "questions"
                ] == pytest.approx(expected_means[name], abs=0.005)


@pytest.mark.parametrize("granularity", ["session", "turn"])
def test_standard_ndcg_matches_scikit_learn(run_cli, longmemeval, tmp_path, granularity):
    expansion_options = (
        "--expand",
        "summary",
        "--join",
        "replace",
        "--writer",
        PROMPT_HASH_MODEL,
    )  # randomises the gold rank
    _, stdout, _ = run_cli(
        "retrieve",
        "--task",
        f"longmemeval:{longmemeval}",
        "--granularity",
        granularity,
        *expansion_options,
        "--json",
        "--out",
        "log",
    )
    expected = []
    for row in [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()][:7]:
        ids = [item["corpus_id"] for item in row["retrieval_results"]["ranked_items"]]
        sessions = list(dict.fromkeys(name if granularity == "session" else name.rpartition("_")[0] for name in ids))
        assert sorted(sessions) == sorted(row["haystack_session_ids"])
        gains = [name in row["answer_session_ids"] for name in sessions]
        expected.append(ndcg_score([gains], [-np.arange(len(gains))], k=10))
    assert 0 < np.mean(expected) < 0.9
    assert (json.loads(stdout)["questions"], json.loads(stdout)["ndcg@10"]) == (7, pytest.approx(np.mean(expected)))


def test_oracle_retriever_scores_one_and_is_rejected_by_rag(run_cli, longmemeval):
    task = ("--task", f"longmemeval:{longmemeval}")
    assert json.loads(run_cli("retrieve", *task, "--retriever", "oracle", "--json")[1])["ndcg@3"] == 1
    status, _, message = run_cli("run", *task, "--strategy", "rag,retriever=oracle", "--model", "none")
    assert (status, "never sees gold" in message) == (2, True)


def test_expansion_runs_once_per_text(run_sweep, longmemeval, recorded_prompts):
    run_sweep(
        task=f"longmemeval:{longmemeval}",
        strategy=f"rag,expand=facts,writer={PROMPT_HASH_MODEL}",
        model="none",
        lengths="4k,8k",
    )
    assert len(recorded_prompts) == len({prompt.text for prompt in recorded_prompts}) > 90


@pytest.mark.hub
def test_reranker_overrides_term_overlap():
    texts = ["Which city do people live in? A quiz.", "I moved to Lisbon, a city that I love.", *generate_small_talk(4)]
    bm25_scores, reranked_scores = (
        score_texts(retriever, texts, "Which city did I relocate to and live in?")
        for retriever in ("bm25", "bm25,rerank=[cross-encoder/ms-marco-MiniLM-L6-v2,weight=5]")
    )
    assert (bm25_scores.argmax(), reranked_scores.argmax()) == (0, 1)


@pytest.mark.hub
@pytest.mark.parametrize("check", STRATEGY_CHECKS)
def test_hybrid_passes_conformance_checks(check):
    check("rag,retriever=hybrid,reading=direct")


@given(st.lists(st.integers(0, 40), max_size=60), st.integers(1, 12))
def test_lazy_ranking_equals_a_full_sort(scores, repeat_count):
    scores = scores * repeat_count
    expected = sorted(range(len(scores)), key=lambda index: (scores[index], index), reverse=True)
    assert list(_iter_ranked_indices(np.array(scores, float))) == expected


@pytest.mark.hub
def test_hybrid_reranks_only_the_turns_nearest_to_the_question(monkeypatch):
    retriever, reranked_texts = Builder().build_and_prepare("retriever", "hybrid,rerank_turns=2"), []
    monkeypatch.setattr(
        type(retriever.rerank),
        "encode_texts",
        lambda _, texts, query: reranked_texts.extend(texts) or [np.ones((1, 1), np.float32)] * len(texts),
    )
    relevant_texts = ["I adopted a beagle puppy.", "My dog sleeps all day."]
    texts = ["Interest rates rose.", relevant_texts[0], "The train was late.", relevant_texts[1], "I filed my taxes."]
    index = retriever.create_index(CostCounter())
    index.add_keys([tuple(Turn("user", text) for text in texts)])
    index.score_queries(["Which breed is my dog?"])
    assert sorted(reranked_texts) == relevant_texts
