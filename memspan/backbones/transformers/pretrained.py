"""Options and files of a model in the transformers layout. Loads no weights."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from memspan.backbones.local.codec import Codec
from memspan.backbones.transformers.chat_template import build_codec
from memspan.errors import InputError, summarise_exception
from memspan.files import get_model_identity
from memspan.specs import REQUIRED, Component, Size, option

if TYPE_CHECKING:
    import torch

    from memspan.backbones.transformers.footprint import CacheSizeModel

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Pretrained(Component):
    target: str = option(REQUIRED, "a model name on the Hub, or a directory", identity=False)
    revision: str | None = option(None, "a branch or commit on the Hub", identity=False)
    window: Size | None = option(None, "the token limit; by default the model's")
    yarn: Annotated[float, Field(gt=1)] | None = option(None, "scale RoPE by this factor, with YaRN")
    chat: bool | None = option(None, "use the chat template; by default if there is one")
    thinking: Size | None = option(None, "let the model reason first, for up to this many tokens")
    trust_remote_code: bool = option(False, "run code from the model's repository", identity=False)

    @property
    def model_name_or_path(self) -> str:
        return str(Path(self.target).expanduser()) if self.target.startswith("~") else self.target

    @cached_property
    def _commit(self) -> str | None:
        """The Hub commit of `revision`, so that all files are of one version and cached ones need no request."""
        if Path(self.target).expanduser().is_dir():
            return None
        return get_model_identity(self.target, ["config.json"], self.revision)["commit"]

    def load_pretrained(self, loader: Any, **loader_options: Any) -> Any:
        try:
            return loader.from_pretrained(
                self.model_name_or_path,
                revision=self._commit,
                trust_remote_code=self.trust_remote_code,
                **loader_options,
            )
        except Exception as error:  # from_pretrained raises many unrelated exception types
            reason = summarise_exception(error)
            if "trust_remote_code" in str(error):
                reason = "it requires custom code; add trust_remote_code=true if you trust it"
            raise InputError(f"cannot load the model {self.target}: {reason}") from error

    @cached_property
    def config(self) -> Any:
        _ = self._commit  # fails earlier than AutoConfig, with a clearer error
        from transformers import AutoConfig

        config = self.load_pretrained(AutoConfig)
        if self.yarn:
            text_config = config.get_text_config(decoder=True)
            rope_parameters = getattr(text_config, "rope_parameters", None) or {}
            if "rope_theta" not in rope_parameters:
                raise InputError(f"{self.target} has no single RoPE configuration for yarn= to scale")
            if rope_parameters.get("rope_type", "default") not in ("default", "dynamic"):
                raise InputError(
                    f"yarn= would discard the {rope_parameters['rope_type']} scaling that {self.target} already has"
                )
            original_window = text_config.max_position_embeddings
            yarn_parameters = {
                "rope_type": "yarn",
                "factor": self.yarn,
                "original_max_position_embeddings": original_window,
            }
            text_config.rope_parameters = {**text_config.rope_parameters, **yarn_parameters}
            text_config.max_position_embeddings = int(original_window * self.yarn)
        for parameters in _iter_rope_parameters(config):
            original_window = parameters.get("original_max_position_embeddings", 0)
            if parameters.get("rope_type") == "longrope" and self._uses_long_factors(original_window):
                parameters["short_factor"] = parameters["long_factor"]
        return config

    @property
    def needs_static_rope(self) -> bool:
        return True

    def _uses_long_factors(self, original_window: int) -> bool:
        """LongRoPE switches factors once a text passes `original_window`, which would invalidate a cache. As in vLLM,
        a larger window therefore uses the long factors at every length."""
        return self.needs_static_rope and (self.window is None or self.window > original_window)

    @property
    def has_pinned_long_factors(self) -> bool:
        return any(
            parameters.get("rope_type") == "longrope" and parameters["short_factor"] == parameters["long_factor"]
            for parameters in _iter_rope_parameters(self.config)
        )

    @property
    def config_window(self) -> int | None:
        return getattr(self.config.get_text_config(decoder=True), "max_position_embeddings", None)

    @cached_property
    def static_rope_window(self) -> int | None:
        """The maximum sequence length at which position encodings are independent of the sequence length."""
        return self.length_dependent_rope.get("original_max_position_embeddings", self.config_window)

    @property
    def length_dependent_rope(self) -> dict[str, Any]:
        """The parameters of a RoPE whose frequencies change with the sequence length; empty if there is none."""
        rope_types = ("dynamic",) if self.has_pinned_long_factors else ("dynamic", "longrope")
        candidates = _iter_rope_parameters(self.config)
        return next((parameters for parameters in candidates if parameters.get("rope_type") in rope_types), {})

    def predict_cache_bytes(self, token_count: int, dtype: "torch.dtype") -> int | None:
        """Returns the size of the cache or state after `token_count` tokens, without loading weights."""
        from memspan.backbones.transformers.footprint import trace_cache_size

        if dtype not in self._size_models_by_dtype:
            self._size_models_by_dtype[dtype] = trace_cache_size(self.config, dtype, self.trust_remote_code)
        return size_model.predict_bytes(token_count) if (size_model := self._size_models_by_dtype[dtype]) else None

    @cached_property
    def _size_models_by_dtype(self) -> dict["torch.dtype", "CacheSizeModel | None"]:
        return {}

    @cached_property
    def checkpoint_fingerprint(self) -> dict[str, Any]:
        """The identity of the weight and tokenizer files. Raises InputError if they are unavailable."""
        rope_settings = {"longrope": "long"} if self.has_pinned_long_factors else {}
        return get_model_identity(self.target, _WEIGHT_FILES, self._commit) | rope_settings

    def get_format1_fingerprint(self) -> dict[str, Any] | None:
        """Format 1 put gpt-oss's cue outside any channel."""
        is_harmony = self.config.model_type == "gpt_oss"
        return None if is_harmony else self.fingerprint()

    def make_codec(self) -> Codec:
        from transformers import AutoTokenizer, GenerationConfig

        try:
            end_token_ids = self.load_pretrained(GenerationConfig).eos_token_id
        except InputError:  # the file is optional
            end_token_ids = getattr(self.config.get_text_config(decoder=True), "eos_token_id", None)
        end_token_ids = end_token_ids if isinstance(end_token_ids, list) else [end_token_ids]
        # Where mistral-common is installed, its tokenizer would be chosen, and that has no chat template to split.
        tokenizer = self.load_pretrained(AutoTokenizer, mistral_format=False)
        return build_codec(tokenizer, end_token_ids, chat=self.chat, thinking=self.thinking or 0)


def _iter_rope_parameters(config: Any) -> Iterator[dict[str, Any]]:
    """Yield the model's RoPE parameters, and those of each layer type."""
    rope_parameters = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    yield rope_parameters
    yield from (parameters for parameters in rope_parameters.values() if isinstance(parameters, dict))
