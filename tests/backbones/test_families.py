"""Every family of model streams and forks to the logits of one plain pass."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from memspan.backbones.base import Prompt
from memspan.backbones.local.attention.kv_engine import KvEngine
from memspan.backbones.local.decoding import compute_log_likelihoods
from memspan.backbones.local.forking import iter_tensors
from memspan.backbones.local.hardware import BatchLimits
from memspan.backbones.local.packed_linear import PackedLinear
from memspan.backbones.transformers.backbone import Transformers
from memspan.backbones.transformers.cached import LibraryCacheEngine
from memspan.backbones.transformers.routes import create_load_check, select_engine
from memspan.errors import InputError
from tests.backbones.families import FAMILIES, compute_one_pass_logits, make_tiny_model, save_model, strengthen_weights
from tests.backbones.helpers import (
    HISTORY,
    QUESTIONS,
    compute_final_logits,
    get_max_abs_error,
    make_backbone,
    make_random_tokens,
    open_context,
    prefill_cache,
    summarise_completions,
)

TOKENS = make_random_tokens(61)
TOKEN_CHUNKS = TOKENS[:19], TOKENS[19:20], TOKENS[20:]
SUFFIXES = [[7, 8, *make_random_tokens(length, seed=length)] for length in (9, 2, 5)]
LIMITS = BatchLimits(chunk=16, batch_memory=1 << 20, history_memory=1 << 20)
ROPE_PARAMETERS = {
    "dynamic": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
    "longrope": {
        "rope_type": "longrope",
        "factor": 4.0,
        "rope_theta": 100.0,
        "original_max_position_embeddings": 40,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def backbone(family, tmp_path_factory):
    return make_backbone(Transformers, save_model(make_tiny_model(family), tmp_path_factory.mktemp(family)), chunk=13)


@pytest.fixture(scope="module")
def reference_model(backbone):
    return AutoModelForCausalLM.from_pretrained(backbone.target)


@pytest.fixture(scope="module")
def expected_logits(reference_model):
    return torch.stack([compute_one_pass_logits(reference_model, TOKENS + suffix) for suffix in SUFFIXES])


@pytest.fixture(scope="module")
def cache(backbone):
    return prefill_cache(backbone.engine, *TOKEN_CHUNKS)


def compute_streaming_error(engine, reference_model, token_chunks, suffix):
    actual_logits = compute_final_logits(engine, prefill_cache(engine, *token_chunks), [suffix])[0]
    tokens = [token for chunk in (*token_chunks, suffix) for token in chunk]
    return get_max_abs_error(actual_logits, compute_one_pass_logits(reference_model, tokens))


def make_rope_model(rope_type, max_positions):
    rope_parameters = dict(ROPE_PARAMETERS[rope_type])
    return make_tiny_model("llama", rope_parameters=rope_parameters, max_position_embeddings=max_positions)


def test_streamed_logits_equal_one_pass(family, backbone, cache, expected_logits):
    engine = backbone.engine
    assert ("kv" if isinstance(engine, KvEngine) else engine.kernel) == FAMILIES[family][0]
    assert get_max_abs_error(compute_final_logits(engine, cache, SUFFIXES), expected_logits) < 1e-4


@torch.inference_mode()
def test_log_likelihoods_equal_one_pass(backbone, cache, reference_model):
    targets = [make_random_tokens(length, seed=7) for length in (1, 6, 3)]
    expected_totals = []
    for suffix, target in zip(SUFFIXES, targets, strict=True):
        logits = reference_model(torch.tensor([TOKENS + suffix + target[:-1]]), use_cache=False).logits[0]
        expected_totals.append(float(logits[-len(target) :].log_softmax(-1)[range(len(target)), target].sum()))
    assert compute_log_likelihoods(backbone.engine, cache, SUFFIXES, targets) == pytest.approx(
        expected_totals, abs=1e-3
    )


def test_questions_decode_as_one_batch_to_their_unbatched_replies(backbone, monkeypatch):
    prompts = [*QUESTIONS, Prompt("Question: and what else?", max_tokens=5, temperature=1.5, seed="a")]
    context, engine, batch_sizes = open_context(backbone, HISTORY[:2]), backbone.engine, []
    expected_replies = [summarise_completions(context.generate([prompt]))[0] for prompt in prompts]
    start_batch = engine.start_batch
    monkeypatch.setattr(engine, "start_batch", lambda rows: batch_sizes.append(len(rows)) or start_batch(rows))
    assert summarise_completions(context.generate(prompts)) == expected_replies
    assert batch_sizes == ([1] * len(prompts) if backbone.config.model_type == "rwkv" else [len(prompts)])


def test_questions_leave_the_cache_unchanged(backbone, cache):
    def copy_contents():
        if isinstance(backbone.engine, KvEngine):  # slots past the history belong to forks
            return [tensor.clone() for layer in cache.buffer.layers for tensor in cache.get_entries(layer)]
        return [tensor.clone() for tensor in iter_tensors(cache)]

    original_tensors = copy_contents()
    compute_final_logits(backbone.engine, cache, [[4, 5, *make_random_tokens(length, seed=1)] for length in (30, 2)])
    assert original_tensors
    assert all(torch.equal(*pair) for pair in zip(original_tensors, copy_contents(), strict=True))


@torch.inference_mode()
def test_a_zeroed_cache_gives_other_logits(backbone, cache, expected_logits):
    """Where there is a scan, only its state is zeroed, so that attention cannot compensate for losing it."""
    zeroed_cache = copy.deepcopy(cache)
    layers = getattr(getattr(zeroed_cache, "state", None), "layers", ())
    scan_states = list(iter_tensors([getattr(layer, "recurrent_states", None) for layer in layers]))
    for tensor in scan_states or filter(torch.is_floating_point, iter_tensors(zeroed_cache)):
        tensor.zero_()
    assert get_max_abs_error(compute_final_logits(backbone.engine, zeroed_cache, SUFFIXES), expected_logits) > 0.01


def test_cache_size_is_measured_and_predicted(family, backbone, cache):
    unloaded_backbone = make_backbone(Transformers, backbone.target)
    sizes = [prefill_cache(backbone.engine, TOKENS[:5]).nbytes, cache.nbytes]
    assert backbone.has_fixed_state == FAMILIES[family][1] == (sizes[0] == sizes[1]) == (cache.entry_count == 0)
    assert (backbone.max_window is None) == backbone.has_fixed_state
    assert cache.position == len(TOKENS)
    assert [unloaded_backbone.predict_state_bytes(token_count) for token_count in (5, len(TOKENS))] == sizes
    assert "engine" not in vars(unloaded_backbone)


def test_a_fixed_state_can_be_saved_and_restored(backbone):
    context = open_context(backbone, HISTORY[:4])
    serialised_state = context.save_state()
    assert (serialised_state is not None) == backbone.has_fixed_state
    if serialised_state:
        restored_context = backbone.open()
        restored_context.restore_state(serialised_state)
        assert restored_context.score(QUESTIONS[:1], ["yes"]) == context.score(QUESTIONS[:1], ["yes"])


def test_a_history_may_be_shorter_than_a_convolution(backbone, reference_model):
    token_chunks = TOKENS[:1], TOKENS[1:3], TOKENS[3:]
    assert compute_streaming_error(backbone.engine, reference_model, token_chunks, SUFFIXES[0]) < 1e-4


@pytest.mark.parametrize("family_name", ["mamba", "falcon_mamba", "jamba"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_restarted_scan_is_detected_even_when_the_logits_hide_it(family_name, dtype):
    model = make_tiny_model(family_name)
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("A_log"):
            weight.fill_(5)  # the scan decays at once, so only the convolution affects the logits
    model = model.to(dtype)
    load_check = create_load_check(model, LIMITS)
    assert load_check.is_passed_by(LibraryCacheEngine(model, LIMITS))
    assert select_engine(model, load_check, LIMITS, family_name).kernel == "library-stepwise"


def test_logits_alone_detect_a_restarted_scan_with_slow_decay():
    model = make_tiny_model("mamba")
    assert not create_load_check(model, LIMITS).is_passed_by(LibraryCacheEngine(model, LIMITS))


def test_a_model_that_ignores_its_cache_is_refused():
    model = make_tiny_model("mistral")
    forward = model.forward
    model.forward = lambda input_ids, use_cache, **_: forward(input_ids=input_ids, use_cache=use_cache)
    with pytest.raises(InputError, match="cannot stream"):
        select_engine(model, create_load_check(model, LIMITS), LIMITS, "stateless")


def test_linear_layers_are_restored_for_a_model_that_uses_a_weight_directly(tmp_path):
    model = make_tiny_model("mamba", hidden_size=128, time_step_rank=128)
    engine = make_backbone(Transformers, save_model(model, tmp_path)).engine
    assert not any(isinstance(module, PackedLinear) for module in engine.model.modules())
    assert compute_streaming_error(engine, model, [TOKENS], [5, 6]) < 1e-4


@pytest.mark.parametrize(("rope_type", "max_positions", "window"), [("dynamic", 40, None), ("longrope", 160, 40)])
def test_length_dependent_rope_is_exact_within_its_original_length(rope_type, max_positions, window, tmp_path):
    directory = save_model(make_rope_model(rope_type, max_positions), tmp_path)
    backbone = make_backbone(Transformers, directory, chunk=7, window=window)
    assert backbone.max_window == 40
    assert backbone.predict_state_bytes(38) == prefill_cache(backbone.engine, TOKENS[:38]).nbytes
    reference_model = make_rope_model(rope_type, max_positions)
    assert compute_streaming_error(backbone.engine, reference_model, [TOKENS[:38]], TOKENS[38:40]) < 1e-4

    engine = make_backbone(Transformers, directory, window=160, reread=True).engine
    for suffix in SUFFIXES:
        assert compute_streaming_error(engine, make_rope_model(rope_type, max_positions), TOKEN_CHUNKS, suffix) < 1e-4


def test_dynamic_rope_cannot_stream_past_its_original_length(tmp_path):
    with pytest.raises(InputError, match="reread=true"):
        make_backbone(Transformers, save_model(make_rope_model("dynamic", 40), tmp_path), window=41)


def test_longrope_streams_over_its_whole_window(tmp_path):
    model = make_rope_model("longrope", 160)
    backbone = make_backbone(Transformers, save_model(model, tmp_path), chunk=7)
    assert (backbone.max_window, backbone.fingerprint()["longrope"]) == (160, "long")
    assert compute_streaming_error(backbone.engine, model, TOKEN_CHUNKS, SUFFIXES[0]) < 1e-4


def test_yarn_streams_past_the_original_length(tmp_path):
    original_model = make_tiny_model("llama", max_position_embeddings=32)
    yarn_parameters = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    rope_parameters = original_model.config.rope_parameters | yarn_parameters
    scaled_model = make_tiny_model("llama", max_position_embeddings=128, rope_parameters=rope_parameters)
    backbone = make_backbone(Transformers, save_model(original_model, tmp_path), yarn=4.0, chunk=7)
    assert backbone.max_window == 128
    assert compute_streaming_error(backbone.engine, scaled_model, TOKEN_CHUNKS, SUFFIXES[0]) < 1e-4
    assert compute_streaming_error(backbone.engine, original_model, TOKEN_CHUNKS, SUFFIXES[0]) > 0.01


def test_yarn_never_replaces_a_trained_scaling(tmp_path):
    with pytest.raises(InputError, match="longrope"):
        make_backbone(Transformers, save_model(make_rope_model("longrope", 160), tmp_path), yarn=2.0)


def test_learned_positions_cannot_be_extended(tmp_path):
    with pytest.raises(InputError, match="learned positions"):
        make_backbone(Transformers, save_model(make_tiny_model("gpt2"), tmp_path), window=2048)


@pytest.mark.parametrize("kernel", ["auto", "library"])
def test_a_finished_row_never_passes_the_last_learned_position(kernel, tmp_path):
    backbone = make_backbone(Transformers, save_model(make_tiny_model("gpt2", n_positions=64), tmp_path), kernel=kernel)
    long_prompt = Prompt("x" * (63 - backbone.count_required_tokens(Prompt("", max_tokens=0))), max_tokens=1)
    prompts = [long_prompt, *(Prompt("y" * 20 + letter, max_tokens=24) for letter in "abcdefgh")]
    assert backbone.count_required_tokens(long_prompt) == 64
    expected_replies = [summarise_completions(backbone.generate([prompt]))[0] for prompt in prompts]
    assert summarise_completions(backbone.generate(prompts)) == expected_replies
    assert "overflow" not in {status for status, *_ in expected_replies}


@pytest.mark.parametrize(
    ("model_type", "text_family", "vision_config"),
    [
        ("qwen3_5", "qwen3_5_text", {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}),
        ("gemma3", "gemma3_text", {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}),
        ("mistral3", "llama", {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint_streams(model_type, text_family, vision_config, tmp_path):
    config = AutoConfig.for_model(
        model_type,
        text_config=make_tiny_model(text_family).config.to_dict(),
        vision_config={"hidden_size": 16, "intermediate_size": 16, **vision_config},
    )
    model = strengthen_weights(AutoModelForImageTextToText.from_config(config))
    backbone = make_backbone(Transformers, save_model(model, tmp_path), chunk=13)
    assert compute_streaming_error(backbone.engine, model, TOKEN_CHUNKS, SUFFIXES[0]) < 1e-4
    assert backbone.predict_state_bytes(len(TOKENS)) == prefill_cache(backbone.engine, TOKENS).nbytes
