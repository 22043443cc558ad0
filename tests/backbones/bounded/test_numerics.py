"""A bounded cache against independent oracles: kvpress, one plain pass, and a naive streaming implementation."""

import copy
import json
from functools import cache

import pytest
import torch
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from memspan import EvictionPolicy, InputError
from memspan.backbones.local.bounded.entries import TAGS, predict_entry_bytes
from memspan.backbones.local.bounded.quantisation import dequantise_vectors, quantise_vectors
from tests.backbones.bounded.helpers import make_engine, make_settings, parametrize_devices, read_tokens
from tests.backbones.bounded.kvpress_fixture import FIXTURE_PATH, make_model_and_tokens
from tests.backbones.families import compute_one_pass_logits, make_tiny_model
from tests.backbones.helpers import compute_final_logits, get_max_abs_error, make_random_tokens

SUFFIX = [7, 8, 9, 10]
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 16}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
ROTARY_VARIANTS = {
    "halves": ("llama", {}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "normalised keys": ("qwen3", {}),
    "neighbours": ("cohere", {}),
    "first channels": ("phi", {"head_dim": 16, "hidden_size": 64}),
    "first neighbours": ("glm", {"head_dim": 16}),
    "last channels": ("deepseek_v3", {**LATENT, "qk_rope_head_dim": 8}),
    "no positions": ("smollm3", {"no_rope_layers": [0]}),
}
POLICIES_BY_PRESS = {
    "StreamingLLMPress": ("window", 4),
    "KnormPress": ("knorm", 0),
    "KeyDiffPress": ("keydiff", 0),
    "ObservedAttentionPress": (f"{__name__}:MeanAttention", 0),
}
get_kvpress_inputs = cache(make_model_and_tokens)


class MeanAttention(EvictionPolicy):
    needs_attention = True

    def score_entries(self, entries):
        return entries.attention / torch.arange(entries.keys.shape[1], 0, -1, device=entries.keys.device)


def compute_bounded_logits(engine, settings, tokens):
    with torch.inference_mode():
        return compute_final_logits(engine, read_tokens(engine, settings, tokens).unpack_cache(), [SUFFIX])[0]


@torch.inference_mode()
def compute_naive_logits(model, tokens, capacity, interval, sinks, compute_scores):
    """Read one interval at a time with the library's cache and attention weights, and rotate keys in place."""
    model.set_attn_implementation("eager")
    library_cache, totals = DynamicCache(), [torch.zeros(2, 0)] * 2
    for piece in torch.tensor([tokens]).split(interval, 1):
        output = model(piece, cache=library_cache, use_cache=True, output_attentions=True)
        for index, (layer, weights) in enumerate(zip(library_cache.layers, output.attentions, strict=True)):
            totals[index] = torch.nn.functional.pad(totals[index], (0, piece.shape[1]))
            totals[index] += weights[0].sum(1).unflatten(0, (2, -1)).sum(1)
            if layer.keys.shape[2] <= capacity:
                continue
            scores = compute_scores(layer.keys[0], totals[index].clone())
            scores[:, :sinks] = torch.inf
            kept = scores.topk(capacity).indices.sort().values
            totals[index] = totals[index].gather(1, kept)
            keys, values = (
                tensor[0].take_along_dim(kept[..., None], 1)[:, None] for tensor in (layer.keys, layer.values)
            )
            keys, _ = apply_rotary_pos_emb(keys, keys, *model.model.rotary_emb(keys, torch.arange(capacity) - kept))
            layer.keys, layer.values = keys.transpose(0, 1), values.transpose(0, 1)
    return model(torch.tensor([SUFFIX]), cache=library_cache, use_cache=True).logits[0, -1]


NAIVE_SCORES = {
    "window": lambda keys, _: torch.arange(float(keys.shape[1])).repeat(2, 1),
    "knorm": lambda keys, _: -keys.norm(dim=-1),
    "knorm,keep=largest": lambda keys, _: keys.norm(dim=-1),
    "keydiff": lambda keys, _: -torch.cosine_similarity(keys, (keys / keys.norm(dim=-1)[..., None]).mean(1, True), -1),
    "h2o": lambda _, totals: torch.cat([totals[:, :-15], totals[:, -15:] + torch.inf], 1),
}


@parametrize_devices
@pytest.mark.parametrize(
    "case", json.loads(FIXTURE_PATH.read_text()), ids=lambda case: f"{case['press']}{case['seed']}"
)
def test_one_shot_eviction_keeps_the_indices_of_kvpress(case, device):
    model, tokens = get_kvpress_inputs(case["seed"], case["token_count"])
    policy, sinks = POLICIES_BY_PRESS[case["press"]]
    settings = make_settings(len(case["kept_indices"][0][0]), f"{policy},interval=1k", sinks)
    bounded_cache = read_tokens(make_engine(copy.deepcopy(model), device), settings, tokens)
    assert [entries["positions"].tolist() for entries in bounded_cache.layers] == case["kept_indices"]


@parametrize_devices
@pytest.mark.parametrize("policy", NAIVE_SCORES)
def test_streamed_logits_equal_a_naive_implementation(policy, device):
    model, tokens = get_kvpress_inputs(2, 600)
    expected = compute_naive_logits(copy.deepcopy(model), tokens, 30, 23, 2, NAIVE_SCORES[policy])
    engine = make_engine(copy.deepcopy(model), device)
    actual = compute_bounded_logits(engine, make_settings(30, f"{policy},interval=23", 2), tokens)
    assert get_max_abs_error(actual, expected) < 1e-3


@parametrize_devices
@pytest.mark.parametrize("variant", ROTARY_VARIANTS)
def test_window_past_the_models_own_equals_one_pass_over_the_kept_tokens(variant, device):
    """In a model of one layer, an entry depends only on its token and its position."""
    family, options = ROTARY_VARIANTS[variant]
    model = make_tiny_model(family, num_hidden_layers=1, max_position_embeddings=64, **copy.deepcopy(options))
    tokens = make_random_tokens(700)
    expected = compute_one_pass_logits(model, tokens[:4] + tokens[-36:] + SUFFIX)
    actual = compute_bounded_logits(make_engine(model, device), make_settings(40, "window,interval=16"), tokens)
    assert get_max_abs_error(actual, expected) < 1e-4 * float(expected.abs().max())


@parametrize_devices
@pytest.mark.parametrize("bits", [None, 4])
def test_key_that_moves_many_times_is_stored_unchanged(bits, device):
    engine = make_engine(make_tiny_model("llama", num_hidden_layers=1).bfloat16(), device)
    settings, tokens = make_settings(200, "window,interval=4", bits=bits), make_random_tokens(702)
    early_entries, late_entries = (read_tokens(engine, settings, tokens[:count]).layers[0] for count in (512, 702))
    for name, tensor in early_entries.items():  # tokens 506 to 511, after 48 more evictions
        assert tensor[:, -6:].equal(late_entries[name][:, 4:10])


def test_positions_that_are_not_a_rotation_are_refused_on_first_use():
    with pytest.raises(InputError, match="layer 0 does not encode positions by rotating its keys"):
        read_tokens(make_engine(make_tiny_model("gpt2")), make_settings(8), [1, 2, 3])


@parametrize_devices
@pytest.mark.parametrize(("bits", "size"), [(8, 48), (4, 64), (2, 48), (2, 7)])
def test_quantisation_is_packed_and_within_half_a_step(bits, size, device):
    vectors = torch.randn(3, 50, size, generator=torch.Generator().manual_seed(0)).to(device)
    vectors[0, 0], vectors[1, :, 2] = 0, 30
    codes, scales = quantise_vectors(vectors, bits)
    assert (codes.dtype, codes.shape[-1]) == (torch.uint8, -(-size * bits // 8))
    rms_errors = (dequantise_vectors(codes, scales, bits, size) - vectors).square().mean(-1).sqrt()
    assert (rms_errors <= 0.51 * scales[..., 1].float()).all()
    assert rms_errors[1].mean() < 30 / (2**bits - 1) / 4  # an outlier channel does not set the step


@parametrize_devices
def test_logit_error_grows_as_bits_fall(device):
    model, tokens = make_tiny_model("qwen3"), make_random_tokens(150)
    expected, engine = compute_one_pass_logits(model, tokens + SUFFIX), make_engine(model, device)
    errors = [
        get_max_abs_error(compute_bounded_logits(engine, make_settings(150, bits=bits), tokens), expected)
        for bits in (None, 16, 8, 4, 2)
    ]
    assert errors == sorted(errors)
    assert (errors[0] < 2e-5, errors[1] < 5e-3, errors[2] < 0.05) == (True, True, True)


@parametrize_devices
@pytest.mark.parametrize(
    ("policy", "bits", "head_entry_bytes"),
    [("window", None, 128 + 4), ("keydiff", 16, 64 + 4), ("knorm", 8, 32 + 8 + 4), ("h2o", 2, 8 + 8 + 4 + 4)],
)
def test_allocated_storage_is_that_of_the_live_entries(policy, bits, head_entry_bytes, device):
    engine, settings = make_engine(make_tiny_model("qwen3"), device), make_settings(50, policy, bits=bits)
    for token_count in (9, 700):
        bounded_cache = read_tokens(engine, settings, make_random_tokens(token_count))
        tensors = [tensor for entries in bounded_cache.layers for name, tensor in entries.items() if name != TAGS]
        expected_bytes = min(token_count, 50) * 2 * 2 * head_entry_bytes
        assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) == bounded_cache.nbytes == expected_bytes
        tag_bytes = sum(entries[TAGS].untyped_storage().nbytes() for entries in bounded_cache.layers)
        assert tag_bytes == min(token_count, 50) * 2 * 2 * 8
    assert predict_entry_bytes(settings, engine.cache_layout) == 2 * 2 * head_entry_bytes
