"""Selects a model's engine from its config and `kernel=`, and asserts that the engine streams correctly."""

from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from memspan.backbones.local.engine import Engine
from memspan.backbones.local.hardware import BatchLimits
from memspan.backbones.local.load_check import LoadCheck
from memspan.backbones.local.packed_linear import pack_linear_layers
from memspan.backbones.transformers.attention import create_kv_engine
from memspan.backbones.transformers.cached import LibraryCacheEngine, RereadingEngine
from memspan.errors import InputError, summarise_exception

_MAX_SAMPLED_TOKEN_ID = 20_000  # the highest ids are often untrained, or stand for images
_REREAD_ADVICE = "Try dtype=float32, or reread=true, which reads the whole prompt for every token."


def create_load_check(model: Any, limits: BatchLimits, max_window: int | None = None) -> LoadCheck:
    reference = RereadingEngine(model, limits)
    return LoadCheck(
        lambda tokens: reference.compute_logits(torch.tensor([tokens], device=model.device), 1),
        min(reference.vocabulary_size, _MAX_SAMPLED_TOKEN_ID),
        model.device,
        model.dtype,
        max_window,
    )


def has_fixed_state(config: Any) -> bool:
    return config.model_type == "rwkv" or _get_layer_kinds(config) == {"linear"}


def has_plain_attention(config: Any) -> bool:
    # Llama 4 scales its queries by a position that it takes from the library's cache.
    reads_cache_position = getattr(config.get_text_config(decoder=True), "attn_temperature_tuning", False)
    return _get_layer_kinds(config) == {"full"} and not reads_cache_position


@torch.inference_mode()
def select_engine(
    model: Any,
    load_check: LoadCheck,
    limits: BatchLimits,
    model_name: str,
    kernel: str = "auto",
    cuda_graphs: bool = False,
    pack_layers: bool = False,
) -> Engine[Any]:
    """Nothing falls back: an engine that fails raises InputError, which names the option that selects another."""
    can_use_kv_engine = kernel != "library" and has_plain_attention(model.config)
    engine: Engine[Any]
    advice = "Try kernel=library, which uses the model's own cache." if can_use_kv_engine else _REREAD_ADVICE
    try:
        if kv_engine := create_kv_engine(model, limits, kernel) if can_use_kv_engine else None:
            engine = kv_engine
            if cuda_graphs and kv_engine.enable_cuda_graphs():
                advice = f"Try cuda_graphs=false. {advice}"
        elif kernel in ("auto", "library"):
            engine = library_engine = LibraryCacheEngine(model, limits, has_fixed_state(model.config))
            advice = _REREAD_ADVICE
            library_engine.inspect_cache()
        else:
            raise InputError(f"kernel={kernel} needs plain full attention in every layer, which {model_name} lacks")
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each model and kernel raises its own exception types
        message = f"{model_name} cannot stream a history on kernel={kernel}: {summarise_exception(error)}. {advice}"
        raise InputError(message) from error
    if not (pack_layers and pack_linear_layers(model, is_model_correct=lambda: load_check.is_passed_by(engine))):
        load_check.assert_passes(engine, model_name, advice)
    return engine


def _get_layer_kinds(config: Any) -> set[str]:
    try:
        cache = DynamicCache(config=config)
    except (KeyError, AttributeError):  # a model with its own code may have layers that the library does not know
        return {"other"}

    def classify_layer(layer: Any, is_linear: bool) -> str:
        if type(layer) is DynamicLayer:
            return "full"
        return "linear" if is_linear and not isinstance(layer, DynamicLayer) else "other"

    layers = zip(cache.layers, cache.is_linear, cache.is_dummy, strict=True)
    return {classify_layer(layer, is_linear) for layer, is_linear, is_dummy in layers if not is_dummy}
