import os
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Annotated, Any, Literal

from pydantic import Field

from memspan.backbones.base import Completion, Prompt
from memspan.backbones.local.backbone import InProcessBackbone
from memspan.backbones.local.codec import get_sampling_seed
from memspan.backbones.local.stopping import truncate_tokens_at_stop
from memspan.backbones.prefix_cache import plan_warm_up_rounds
from memspan.backbones.transformers.pretrained import Pretrained
from memspan.errors import InputError, MemspanError, require_extra, summarise_exception
from memspan.specs import option

# vLLM schedules requests itself, so it is given as many as can be queued.
_CONCURRENCY, _MAX_BATCH_TOKENS = 256, 1 << 23


class Vllm(Pretrained, InProcessBackbone):
    """A causal language model on vLLM's engine, in this process."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option("auto", "auto is the checkpoint's, in 16 bits")
    gpus: Annotated[int, Field(ge=1)] = option(1, "GPUs to split each layer over", identity=False)
    gpu_memory: Annotated[float, Field(gt=0, le=1)] | None = option(
        None, "the share of each GPU to use; by default vLLM's", identity=False
    )

    def prepare(self) -> None:
        require_extra("vllm", "a vllm: model")
        if self.max_window is None:
            raise InputError(f"{self.target} names no window, and vLLM needs one; add window=SIZE")
        if self.window and self.config_window and self.window > self.config_window:
            raise InputError(f"vLLM runs {self.target} on at most {self.config_window:,} tokens; see yarn=FACTOR")
        _ = self.codec, self.key

    def fingerprint(self) -> dict[str, Any]:
        return self.checkpoint_fingerprint

    @property
    def max_window(self) -> int | None:
        return self.window or self.static_rope_window

    @property
    def default_concurrency(self) -> int:
        return _CONCURRENCY

    @property
    def max_batch_tokens(self) -> int:
        return _MAX_BATCH_TOKENS

    def predict_state_bytes(self, token_count: int) -> int | None:
        import torch

        return self.predict_cache_bytes(token_count, torch.float32 if self.dtype == "float32" else torch.bfloat16)

    def make_engine(self) -> Any:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        if self.gpus == 1:  # a spawned engine process would import the user's script again
            os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        try:
            return import_module("vllm").LLM(
                model=self.model_name_or_path,
                revision=self.revision,
                trust_remote_code=self.trust_remote_code,
                dtype=self.dtype,
                max_model_len=self.max_window,
                hf_overrides=self._get_config_overrides(),
                tensor_parallel_size=self.gpus,
                enable_prefix_caching=True,
                generation_config="vllm",  # not the checkpoint's sampling settings
                **({"gpu_memory_utilization": self.gpu_memory} if self.gpu_memory else {}),
            )
        except Exception as error:  # starting the engine raises many unrelated exception types
            raise InputError(f"vLLM cannot start {self.target}: {summarise_exception(error)}") from error

    def generate(self, prompts: Sequence[Prompt]) -> list[Completion]:
        token_lists = [self.codec.encode_prompt(prompt) for prompt in prompts]
        completions = [Completion(status="overflow", prompt_tokens=len(tokens)) for tokens in token_lists]
        fitting_indices = [
            index
            for index, prompt in enumerate(prompts)
            if len(token_lists[index]) + self.get_reply_budget(prompt) <= (self.max_window or 0)
        ]
        for positions in plan_warm_up_rounds([prompts[index].text for index in fitting_indices]):
            indices = [fitting_indices[position] for position in positions]
            outputs = self._submit_requests([(prompts[index], token_lists[index]) for index in indices])
            for index, output in zip(indices, outputs, strict=True):
                completions[index] = self._make_completion(prompts[index], len(token_lists[index]), output)
        return completions

    def _make_completion(self, prompt: Prompt, prompt_tokens: int, output: Any) -> Completion:
        generated_tokens, cached_tokens = output.outputs[0].token_ids, output.num_cached_tokens or 0
        config = self.engine.llm_engine.vllm_config
        return replace(
            self.codec.make_completion(prompt, truncate_tokens_at_stop(self.codec, prompt, generated_tokens)),
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            work_tokens=prompt_tokens - cached_tokens + len(generated_tokens),
            device=config.device_config.device_type,
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            kernel="vllm",
        )

    def _get_config_overrides(self) -> dict[str, Any]:
        """vLLM reads the config again for itself, without the change that `yarn` made."""
        if not self.yarn:
            return {}
        text_config = self.config.get_text_config(decoder=True)
        overrides = {name: getattr(text_config, name) for name in ("rope_parameters", "max_position_embeddings")}
        return overrides if text_config is self.config else {"text_config": overrides}

    def _submit_requests(self, requests: Sequence[tuple[Prompt, list[int]]]) -> list[Any]:
        engine, parameters = self.engine, [self._make_sampling_parameters(*request) for request in requests]
        try:
            return engine.generate([{"prompt_token_ids": tokens} for _, tokens in requests], parameters, use_tqdm=False)
        except Exception as error:  # the engine does not recover, so every later answer would be an error too
            raise MemspanError(f"vLLM failed on {self.target}: {summarise_exception(error)}") from error

    def _make_sampling_parameters(self, prompt: Prompt, tokens: list[int]) -> Any:
        # Stop strings are left to the codec: vLLM would also stop at one in white space before the reply.
        return import_module("vllm").SamplingParams(
            temperature=prompt.temperature,
            seed=get_sampling_seed(prompt, tokens) if prompt.temperature else None,
            max_tokens=self.get_reply_budget(prompt),
            stop_token_ids=sorted(self.codec.end),
            detokenize=False,
        )
