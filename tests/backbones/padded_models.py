"""Compares the engine of one of memspan's own models with the pass that trains it."""

import torch

from memspan.backbones.local.engine import Continuation
from tests.backbones.helpers import get_max_abs_error, make_random_tokens

HISTORY_LENGTHS = [3, 141, 0, 70]
# The index of a history, the token count and `logit_count`. The KV engine prefills the longest as it does a history.
ROW_SHAPES = [(0, 1, 1), (0, 9, 3), (1, 4, 4), (1, 135, 2), (2, 6, 1), (3, 66, 5)]
STEP_COUNT, COMPACTION_STEP = 11, 5  # a CUDA graph is captured and replayed before the compaction, and after it


@torch.inference_mode()
def assert_batch_equals_reference(engine, tolerance, reference_model=None):
    """Check ragged prefill, teacher-forced logits, decoding and row compaction, with all histories in one batch."""
    compute_reference_logits = (reference_model or engine.model).compute_reference_logits

    def assert_logits_equal(actual_logits, sequences):
        expected_logits = torch.stack(list(map(compute_reference_logits, sequences)))
        assert actual_logits.shape == expected_logits.shape
        assert get_max_abs_error(actual_logits.to(expected_logits), expected_logits) < tolerance

    histories = [make_random_tokens(length, seed=length) for length in HISTORY_LENGTHS]
    caches = [engine.create_cache() for _ in histories]
    engine.prefill(caches, [history[:2] for history in histories])
    engine.prefill([cache.fork() for cache in caches], [[9] * 8] * len(caches))  # must not change `caches`
    engine.prefill(caches, [history[2:] for history in histories])
    rows, sequences, scored_prefixes = [], [], []
    for history_index, token_count, logit_count in ROW_SHAPES:
        tokens = make_random_tokens(token_count, seed=1000 + token_count)
        rows.append(Continuation(caches[history_index], tokens, 2 * STEP_COUNT, logit_count))
        sequences.append(histories[history_index] + tokens)
        scored_prefixes += [sequences[-1][: len(sequences[-1]) - offset] for offset in reversed(range(logit_count))]

    engine.start_batch(rows).advance(torch.ones(len(rows), dtype=torch.long, device=engine.device))  # nor must this
    batch = engine.start_batch(rows)
    assert_logits_equal(batch.logits, scored_prefixes)
    for step in range(STEP_COUNT):
        if step == COMPACTION_STEP:
            batch.select_rows([1, 3, 4])
            sequences = [sequences[1], sequences[3], sequences[4]]
        tokens = make_random_tokens(len(sequences), seed=2000 + step)
        sequences = [[*sequence, token] for sequence, token in zip(sequences, tokens, strict=True)]
        logits = batch.advance(torch.tensor(tokens, device=engine.device))
        if step in (0, COMPACTION_STEP - 1, STEP_COUNT - 1):
            assert_logits_equal(logits, sequences)
