"""Engines that use a model's own cache, or none: for sliding windows, recurrent layers and length-dependent RoPE."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from memspan.backbones.local.forking import ForkingEngine, OpaqueCache, iter_tensors
from memspan.backbones.local.hardware import BatchLimits

BYTES_PER_TOKEN_ID = 4
_CACHE_KEYWORDS = ("cache", "state", "cache_params", "past_key_values")


class _TransformersEngine(ForkingEngine):
    def __init__(self, model: Any, limits: BatchLimits) -> None:
        super().__init__(model.device, model.dtype, model.get_input_embeddings().num_embeddings, limits)
        self.model = model
        self._parameter_names = inspect.signature(model.forward).parameters

    def _filter_arguments(self, **arguments: Any) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name in self._parameter_names}


class LibraryCacheEngine(_TransformersEngine):
    """With `is_stepwise`, tokens after the first chunk are fed one at a time, for models that restart their scan on
    any later call of several tokens."""

    def __init__(self, model: Any, limits: BatchLimits, has_fixed_state: bool = False) -> None:
        super().__init__(model, limits)
        self.has_fixed_state, self.is_stepwise, self.kernel = has_fixed_state, False, "library"
        # A keyword that the model does not declare would be ignored, and it would run with no history.
        self._cache_keyword = next((name for name in _CACHE_KEYWORDS if name in self._parameter_names), "cache")

    def inspect_cache(self) -> None:
        """Measure how the model's cache grows, whether it can be batched, and whether it needs single steps."""
        cache = self.create_cache()
        self.prefill([cache], [[0, 1, 2]])
        initial_bytes = cache.nbytes
        self.prefill([cache], [[3]])
        self.bytes_per_token = cache.nbytes - initial_bytes
        self.supports_batches = hasattr(cache.state, "reorder_cache")  # RWKV-4 has none, and mixes rows when decoding
        # Comparing logits can miss a restarted scan, where attention or a convolution carries most of the history
        # and rounding hides the rest. A state of NaNs cannot be missed: any use of it makes the logits NaN.
        layers = getattr(cache.state, "layers", ())
        scan_states = list(iter_tensors([getattr(layer, "recurrent_states", None) for layer in layers]))
        for scan_state in scan_states:
            scan_state.fill_(torch.nan)
        tokens = torch.tensor([[4, 5, 6]], device=self.device)
        if scan_states and self.run_model(cache, tokens, tokens, 1).isfinite().all():
            self.is_stepwise, self.kernel = True, "library-stepwise"

    def run_model(self, cache: OpaqueCache, tokens: Tensor, positions: Tensor, logit_count: int) -> Tensor:
        step_size = 1 if self.is_stepwise and cache.state is not None else tokens.shape[1]
        logits: list[Tensor] = []
        for start in range(0, tokens.shape[1], step_size):
            step = slice(start, start + step_size)
            output = self.model(
                input_ids=tokens[:, step],
                use_cache=True,
                **{self._cache_keyword: cache.state},
                **self._filter_arguments(position_ids=positions[:, step], logits_to_keep=logit_count),
            )
            cache.state, logits = getattr(output, self._cache_keyword), [*logits, output.logits][-logit_count:]
        return torch.cat(logits, 1)[:, -logit_count:]

    def select_state_rows(self, cache: OpaqueCache, row_indices: Tensor) -> None:
        if cache.state is not None:
            cache.state.reorder_cache(row_indices)


@dataclass(eq=False)
class _TokenCache(OpaqueCache):
    @property
    def nbytes(self) -> int:
        return BYTES_PER_TOKEN_ID * self.position


class RereadingEngine(_TransformersEngine):
    """Keeps only tokens, and reads them all again for every new one. Correct for any model, and very slow."""

    kernel = "reread"

    def __init__(self, model: Any, limits: BatchLimits, has_dynamic_rope: bool = False) -> None:
        super().__init__(model, replace(limits, chunk=1 << 30))
        self._has_dynamic_rope = has_dynamic_rope

    def create_cache(self) -> OpaqueCache:
        return _TokenCache(torch.zeros(1, 0, dtype=torch.long, device=self.device))

    def read_tokens(self, cache: OpaqueCache, tokens: Tensor, logit_count: int) -> list[Tensor]:
        if logit_count:
            return super().read_tokens(cache, tokens, logit_count)
        cache.state, cache.position = torch.cat([cache.state, tokens.long()], 1), cache.position + tokens.shape[1]
        return []

    def run_model(self, cache: OpaqueCache, tokens: Tensor, positions: Tensor, logit_count: int) -> Tensor:
        cache.state = torch.cat([cache.state, tokens], 1)
        if self._has_dynamic_rope:  # it stays scaled for the longest input so far, until a short one resets it
            self.compute_logits(tokens[:, :1], 1)
        return self.compute_logits(cache.state, logit_count)

    def compute_logits(self, tokens: Tensor, logit_count: int) -> Tensor:
        output = self.model(input_ids=tokens, use_cache=False, **self._filter_arguments(logits_to_keep=logit_count))
        return output.logits[:, -logit_count:]
