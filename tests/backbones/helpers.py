"""Inputs and utilities that the backbone tests share."""

from dataclasses import replace

import pytest
import torch

from memspan.backbones.base import Prompt
from memspan.backbones.local.load_check import compute_decoded_logits
from tests.tiny_models import generate_small_talk

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
HISTORY = [sentence + "\n" for sentence in generate_small_talk(14, seed="history")]
QUESTIONS = [
    Prompt("Question: who?", max_tokens=6),
    Prompt("Question: what did I say about the garden last week?", cue="You said", max_tokens=9),
    Prompt("Question: when?", cue="On", max_tokens=1),
    Prompt("", max_tokens=4),
]


def make_backbone(backbone_type, target, **options):
    backbone = backbone_type(target=str(target), **{"device": "cpu", **options})
    backbone.prepare()
    return backbone


def open_context(backbone, pieces):
    """Return a context that has read each piece before the next arrives."""
    context = backbone.open()
    for piece in pieces:
        context.extend(piece)
        context.get_usage()
    return context


def prepend_history(pieces, prompt):
    return replace(prompt, text="".join(pieces) + prompt.text)


def summarise_completions(completions):
    return [
        (completion.status, completion.text, completion.prompt_tokens, completion.output_tokens)
        for completion in completions
    ]


def make_random_tokens(count, seed=0, vocabulary_size=256):
    return torch.randint(3, vocabulary_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.inference_mode()
def prefill_cache(engine, *token_lists):
    cache = engine.create_cache()
    for tokens in token_lists:
        engine.prefill([cache], [tokens])
    return cache


def compute_final_logits(engine, cache, suffixes):
    """The last token of each suffix is read as a decoding step, if all have several."""
    step_count = int(all(len(suffix) > 1 for suffix in suffixes))
    return compute_decoded_logits(engine, [cache] * len(suffixes), suffixes, step_count).cpu()


def get_max_abs_error(actual, expected):
    return float((actual - expected).abs().max())
