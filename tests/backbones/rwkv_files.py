"""RWKV weights in the layouts that other libraries publish, and the recurrence as its paper states it."""

import torch

from tests.tiny_models import make_rwkv7_weights


def run_token_by_token(r, log_w, k, v, a, b, state):
    """The state is (rows, heads, key, value)."""
    outputs = []
    for step in range(r.shape[1]):
        u = torch.einsum("bhk,bhkv->bhv", a[:, step], state)
        update = b[:, step, :, :, None] * u[:, :, None] + k[:, step, :, :, None] * v[:, step, :, None]
        state = state * log_w[:, step, :, :, None].exp() + update
        outputs.append(torch.einsum("bhk,bhkv->bhv", r[:, step], state))
    return torch.stack(outputs, 1), state


def make_older_weights(version, width=64, head_count=4):
    """Two layers of RWKV-4, 5.2 or 6 with slow decay. Norms and plain projections are the same as in RWKV-7."""
    torch.manual_seed(version)
    weights = {
        name: weight
        for name, weight in make_rwkv7_weights(width=width).items()
        if name.endswith((".weight", ".bias")) and (version > 4 or "ln_x" not in name)
    }
    mix_prefix = "time_maa" if version == 6 else "time_mix"
    decay_shape = {4: (width,), 5: (head_count, width // head_count), 6: (1, 1, width)}[version]
    for layer_index in range(2):
        mix_letters = {"att": {4: "kvr", 5: "kvrg", 6: "xwkvrg"}[version], "ffn": "kr"}
        block = {
            f"{part}.{mix_prefix}_{letter}": torch.rand(1, 1, width)
            for part in mix_letters
            for letter in mix_letters[part]
        }
        block["ffn.receptance.weight"] = torch.randn(width, width) / 8
        block["att.time_decay"] = torch.randn(decay_shape) - 5
        if version == 4:
            block["att.time_first"] = torch.randn(width)
        else:
            block["att.time_faaaa"] = torch.randn(head_count, width // head_count)
            block["att.gate.weight"] = torch.randn(width, width) / 8
        if version == 6:
            shapes = {"maa_w1": (width, 40), "maa_w2": (5, 8, width), "decay_w1": (width, 8), "decay_w2": (8, width)}
            block |= {f"att.time_{name}": torch.randn(shape) / 8 for name, shape in shapes.items()}
        weights |= {f"blocks.{layer_index}.{name}": weight for name, weight in block.items()}
    return weights


def convert_to_fla_weights(official, stack_shifts=False):
    """The parameters of flash-linear-attention's RWKV7ForCausalLM, by their names and shapes there."""
    weights = {"model.embeddings.weight": official["emb.weight"], "lm_head.weight": official["head.weight"]}
    norm_names = {"model.norm": "ln_out", "model.layers.0.pre_norm": "blocks.0.ln0"}
    for layer_index in range(sum(name.endswith("att.r_k") for name in official)):
        fla_prefix, official_prefix = f"model.layers.{layer_index}", f"blocks.{layer_index}"
        norm_names |= {
            f"{fla_prefix}.attn_norm": f"{official_prefix}.ln1",
            f"{fla_prefix}.ffn_norm": f"{official_prefix}.ln2",
        }
        norm_names[f"{fla_prefix}.attn.g_norm"] = f"{official_prefix}.att.ln_x"
        shifts = {f"attn.x_{letter}": official[f"{official_prefix}.att.x_{letter}"] for letter in "rwkvag"}
        block = {"attn.x_x": torch.cat(list(shifts.values())).flatten(1)} if stack_shifts else shifts
        block |= {f"attn.{name}": official[f"{official_prefix}.att.{name}"].squeeze() for name in ("k_k", "k_a", "r_k")}
        block |= {
            f"ffn.{name}": official[f"{official_prefix}.ffn.{name}"].squeeze()
            for name in ("x_k", "key.weight", "value.weight")
        }
        for name in ("receptance", "key", "value", "output"):
            block[f"attn.{name[0]}_proj.weight"] = official[f"{official_prefix}.att.{name}.weight"]
        for letter in "wagv" if layer_index else "wag":
            block[f"attn.{letter}_lora.lora.0.weight"] = official[f"{official_prefix}.att.{letter}1"].T.contiguous()
            block[f"attn.{letter}_lora.lora.2.weight"] = official[f"{official_prefix}.att.{letter}2"].T.contiguous()
            if letter != "g":
                block[f"attn.{letter}_lora.lora.2.bias"] = official[f"{official_prefix}.att.{letter}0"].flatten()
        weights |= {f"{fla_prefix}.{name}": weight for name, weight in block.items()}
    return weights | {
        f"{fla_name}.{part}": official[f"{official_name}.{part}"]
        for fla_name, official_name in norm_names.items()
        for part in ("weight", "bias")
    }
