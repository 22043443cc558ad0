from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from memspan.backbones.local.backbone import LocalBackbone
from memspan.backbones.transformers.pretrained import Pretrained
from memspan.errors import InputError, require_extra
from memspan.specs import option

if TYPE_CHECKING:
    from memspan.backbones.local.attention.kv_cache import CacheLayout
    from memspan.backbones.local.engine import Engine

KernelName = Literal["auto", "cpu-flash", "onednn", "cudnn", "flash", "efficient", "flash-attn", "math", "library"]


class Transformers(Pretrained, LocalBackbone):
    """A causal language model through the transformers library."""

    device_map: str | None = option(None, "spread layers over devices, as in auto; needs accelerate", identity=False)
    reread: bool = option(False, "keep no cache, for a model that cannot stream")
    kernel: KernelName = option("auto", "the attention kernel; library is the model's own", identity=False)
    cuda_graphs: bool = option(True, "replay decoding steps as CUDA graphs where the model allows", identity=False)

    def prepare(self) -> None:
        if self._model_class is None:
            raise InputError(f"{self.target} is a {self.config.model_type} model, not a causal language model")
        static_window = self.static_rope_window
        if self.window and static_window and self.window > static_window and not self.has_fixed_state:
            self._check_window_can_extend(static_window)
        if self.device_map:
            require_extra("accelerate", "device_map=")
        _ = self.codec, self.key

    def fingerprint(self) -> dict[str, Any]:
        return {**self.checkpoint_fingerprint, **super().fingerprint()}

    @property
    def needs_static_rope(self) -> bool:
        return not self.reread

    @cached_property
    def max_window(self) -> int | None:
        return self.window or (None if self.has_fixed_state else self.static_rope_window)

    @cached_property
    def has_fixed_state(self) -> bool:
        from memspan.backbones.transformers.routes import has_fixed_state

        return not self.reread and has_fixed_state(self.config)

    def predict_state_bytes(self, token_count: int) -> int | None:
        from memspan.backbones.transformers.cached import BYTES_PER_TOKEN_ID

        if self.reread:
            return BYTES_PER_TOKEN_ID * token_count
        return self.predict_cache_bytes(token_count, self.placement[1])

    def explain_unbounded_cache(self) -> str | None:
        if self.reread or self.kernel == "library":
            return f"{'reread=true' if self.reread else 'kernel=library'} gives no access to the model's KV cache"
        if reason := super().explain_unbounded_cache():
            return reason
        if not getattr(self.config.get_text_config(decoder=True), "rope_parameters", None):
            return "the model has learned or other non-rotary positions, so its entries cannot move after an eviction"
        return None

    @cached_property
    def cache_layout(self) -> "CacheLayout | None":
        from memspan.backbones.transformers.attention import probe_layers
        from memspan.backbones.transformers.footprint import build_meta_model
        from memspan.backbones.transformers.routes import has_plain_attention

        if not has_plain_attention(self.config):
            return None
        dtype = self.placement[1]
        try:
            probe = probe_layers(build_meta_model(self.config, dtype, self.trust_remote_code))
        except Exception:  # a model that branches on its values cannot run on the meta device, so it is loaded
            return super().cache_layout
        return probe.get_cache_layout(dtype) if probe else None

    def make_engine(self) -> "Engine[Any]":
        from memspan.backbones.transformers.cached import RereadingEngine
        from memspan.backbones.transformers.fused_layers import fuse_norm_layers
        from memspan.backbones.transformers.routes import create_load_check, select_engine

        model = self.load_model()
        limits = self.measure_limits()
        if self.reread:
            return RereadingEngine(model, limits, self.length_dependent_rope.get("rope_type") == "dynamic")
        load_check = create_load_check(model, limits, None if self.has_fixed_state else self.static_rope_window)
        # Accelerate's hooks belong to the layers that it placed, and a graph cannot span devices.
        if not self.device_map:
            fuse_norm_layers(model)
        cuda_graphs = self.cuda_graphs and model.device.type == "cuda" and not self.device_map
        return select_engine(model, load_check, limits, self.target, self.kernel, cuda_graphs, not self.device_map)

    def load_model(self) -> Any:
        from transformers.utils import logging

        logging.disable_progress_bar()
        device, dtype = self.placement
        model, loading_info = self.load_pretrained(
            self._model_class, config=self.config, dtype=dtype, device_map=self.device_map, output_loading_info=True
        )
        if missing_keys := sorted(loading_info["missing_keys"]):  # the library would initialise them at random
            raise InputError(
                f"{self.target} lacks {len(missing_keys)} of its model's weights, such as {missing_keys[0]}"
            )
        return (model if self.device_map else model.to(device)).eval().requires_grad_(False)

    @cached_property
    def _model_class(self) -> Any:
        """The library's auto class. Some multimodal checkpoints have none that loads their text model alone."""
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

        config = self.config
        if config.is_encoder_decoder:
            return None
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or (self.trust_remote_code and hasattr(config, "auto_map")):
            return AutoModelForCausalLM
        from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

        return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else None

    def _check_window_can_extend(self, static_window: int) -> None:
        if self.length_dependent_rope and not self.reread:
            raise InputError(
                f"past {static_window:,} tokens the positions of {self.target} change with the length of the text, so "
                "a cache would give wrong answers. Use reread=true, which is exact but slow, or yarn=FACTOR."
            )
        if hasattr(self.config, "n_positions") or self.config.model_type == "opt":
            raise InputError(f"{self.target} has learned positions for {static_window:,} tokens, and cannot take more")
