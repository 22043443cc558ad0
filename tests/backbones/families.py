"""One tiny transformers model per family, with weights strong enough that a lost state shows."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny_models import VOCABULARY_SIZE, make_tiny_tokenizer

ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
SLIDING = {**ATTENTION, "head_dim": 8, "sliding_window": 24}
MAMBA2 = {**ATTENTION, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
DELTA = {
    **ATTENTION,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2}

# The engine that each must get, whether its state is of fixed size, and its config.
FAMILIES = {
    "mamba": ("library-stepwise", True, {"state_size": 8}),
    "mamba2": ("library", True, {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16}),
    "falcon_mamba": ("library-stepwise", True, {"state_size": 8}),
    "rwkv": ("library", True, {"rescale_every": 1}),
    "jamba": ("library-stepwise", False, {**ATTENTION, **EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1}),
    "bamba": ("library", False, {**MAMBA2, "attn_layer_indices": [1]}),
    "lfm2": ("library", False, {**ATTENTION, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "qwen3_next": (
        "library",
        False,
        {**DELTA, **EXPERTS, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    ),
    "qwen3_5_text": ("library", False, DELTA),
    "granitemoehybrid": (
        "library",
        False,
        {**MAMBA2, "layer_types": ["mamba", "attention"], "num_local_experts": 2, "shared_intermediate_size": 16},
    ),
    "falcon_h1": ("library", False, {**MAMBA2, "mamba_d_ssm": 64}),
    "mistral": ("library", False, SLIDING),
    "gemma2": ("library", False, SLIDING),
    "gemma3_text": ("library", False, {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3": ("kv", False, {**ATTENTION, "head_dim": 16}),
    "gpt2": ("kv", False, {"num_attention_heads": 4}),
}
SLOW_DECAY = {"A_log": -3.0, "dt_bias": -1.0, "dt_proj.bias": -1.0, "time_decay": -4.0}


def make_tiny_model(family, **settings):
    torch.manual_seed(0)
    base_settings = {
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "tie_word_embeddings": False,
    }
    tokens = {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": None}
    family_settings = FAMILIES[family][2] if family in FAMILIES else ATTENTION
    config = AutoConfig.for_model(family, **base_settings | tokens | family_settings | settings)
    return strengthen_weights(AutoModelForCausalLM.from_config(config))


def strengthen_weights(model):
    for name, parameter in model.requires_grad_(False).named_parameters():
        if decay_means := [value for suffix, value in SLOW_DECAY.items() if name.endswith(suffix)]:
            parameter.normal_(decay_means[0], 0.3)
        elif parameter.ndim > 1 and "time_mix" not in name:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    return model.eval()


def save_model(model, directory, **tokenizer):
    model.save_pretrained(directory)
    make_tiny_tokenizer(**tokenizer).save_pretrained(directory)
    return directory


@torch.inference_mode()
def compute_one_pass_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].float()
