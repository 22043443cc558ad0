"""Reads RWKV checkpoints. Every size comes from the file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from memspan.backbones.rwkv.model import Rwkv7, Shape
from memspan.errors import InputError, summarise_exception

_LOW_RANK_NAMES = {"w": "decay", "a": "rate", "g": "gate", "v": "value_mix"}
_LOW_RANK_PARTS = {"0": "up.bias", "1": "down.weight", "2": "up.weight"}
# From the names that flash-linear-attention publishes to those of `Rwkv7`, applied in order.
_FLA_NAME_SUBSTITUTIONS = (
    (r"^model\.embeddings", "emb"),
    (r"^model\.norm", "ln_out"),
    (r"^lm_head", "head"),
    (r"^model\.layers\.0\.pre_norm", "ln0"),
    (r"^model\.layers", "blocks"),
    (r"\.attn_norm\.", ".ln1."),
    (r"\.ffn_norm\.", ".ln2."),
    (r"\.attn\.", ".att."),
    (r"\.r_proj\.", ".receptance."),
    (r"\.k_proj\.", ".key."),
    (r"\.v_proj\.", ".value."),
    (r"\.o_proj\.", ".output."),
    (r"\.g_norm\.", ".ln_x."),
    *((rf"\.{letter}_lora\.", f".{name}.") for letter, name in _LOW_RANK_NAMES.items()),
    (r"\.lora\.0\.", ".down."),
    (r"\.lora\.2\.", ".up."),
)


def read_weights(paths: list[Path]) -> dict[str, Tensor]:
    """The files are memory-mapped, so inspecting names and shapes reads no weights."""
    weights: dict[str, Tensor] = {}
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                weights |= load_file(path)
            else:
                weights |= torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:  # a damaged file can raise any exception type
            raise InputError(f"{path} cannot be read as an RWKV checkpoint: {summarise_exception(error)}") from error
    return weights


@dataclass(frozen=True)
class Layout:
    version: int
    vocabulary_size: int
    layer_count: int
    width: int
    accumulator_size: int  # the float32 values in one layer's state, apart from its two token shifts

    def get_state_bytes(self, dtype: torch.dtype) -> int:
        return self.layer_count * (2 * self.width * dtype.itemsize + self.accumulator_size * torch.float32.itemsize)


def infer_layout(weights: Mapping[str, Tensor], path: Path) -> Layout:
    if "model.layers.0.attn.r_k" in weights:
        weights = _convert_fla_weights(weights)
    version = _detect_version(weights, path)
    try:
        vocabulary_size, width = weights["emb.weight"].shape
        key_width = len(weights["blocks.0.att.key.weight"])
        per_head_name = {5: "time_decay", 6: "time_faaaa", 7: "r_k"}.get(version)
        accumulator_size = (
            key_width * key_width // len(weights[f"blocks.0.att.{per_head_name}"]) if per_head_name else 3 * key_width
        )
    except KeyError as error:
        raise InputError(f"{path} is not a complete RWKV checkpoint: it lacks {error}") from error
    return Layout(version, vocabulary_size, _count_layers(weights), width, accumulator_size)


def _detect_version(weights: Mapping[str, Tensor], path: Path) -> int:
    if "blocks.0.att.r_k" in weights:
        return 7
    if "blocks.0.att.time_maa_x" in weights:
        return 6
    if "blocks.0.att.time_decay" in weights:
        return 5 if "blocks.0.att.ln_x.weight" in weights else 4
    raise InputError(f"{path} is not an RWKV checkpoint: it has none of the weights that identify a version")


def _count_layers(weights: Mapping[str, Tensor]) -> int:
    return sum(name.endswith("ln1.weight") for name in weights)


def build_rwkv7(weights: Mapping[str, Tensor], path: Path) -> Rwkv7:
    weights = _convert_official_weights(weights) if "emb.weight" in weights else _convert_fla_weights(weights)
    # Layer 0's value mix is never used, and only some files have it.
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith("blocks.0.att.value_mix")}
    try:
        with torch.device("meta"):
            model = Rwkv7(_infer_shape(weights))
        vector_names = {name for name, parameter in model.named_parameters() if parameter.ndim == 1}
        state_dict = {name: tensor.flatten() if name in vector_names else tensor for name, tensor in weights.items()}
        model.load_state_dict(state_dict, assign=True)
    except (KeyError, RuntimeError) as error:
        detail = " ".join(str(error).split())[:300]
        raise InputError(f"{path} is a variant of RWKV-7 that memspan cannot run: {detail}") from error
    return model


def _infer_shape(weights: Mapping[str, Tensor]) -> Shape:
    layer_count = _count_layers(weights)
    vocabulary_size, width = weights["emb.weight"].shape

    def get_rank(name: str) -> int:
        return len(weights.get(f"blocks.{layer_count - 1}.att.{name}.down.weight", ()))

    return Shape(
        vocabulary_size=vocabulary_size,
        width=width,
        layer_count=layer_count,
        head_size=weights["blocks.0.att.r_k"].shape[-1],
        hidden_size=len(weights["blocks.0.ffn.key.weight"]),
        decay_rank=get_rank("decay"),
        rate_rank=get_rank("rate"),
        value_rank=get_rank("value_mix"),
        gate_rank=get_rank("gate"),
    )


def _convert_official_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted_weights: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        if match := re.fullmatch(r"(.*\.att)\.([wagv])([012])", name):
            name = f"{match[1]}.{_LOW_RANK_NAMES[match[2]]}.{_LOW_RANK_PARTS[match[3]]}"
            tensor = tensor if match[3] == "0" else tensor.t().contiguous()
        converted_weights[name.replace("blocks.0.ln0", "ln0")] = tensor
    return converted_weights


def _convert_fla_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted_weights: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        for pattern, replacement in _FLA_NAME_SUBSTITUTIONS:
            name = re.sub(pattern, replacement, name)
        if name.endswith(".x_x"):  # early releases stack the six token shifts
            converted_weights |= {name[:-1] + letter: row for letter, row in zip("rwkvag", tensor, strict=True)}
        else:
            converted_weights[name] = tensor
    return converted_weights
