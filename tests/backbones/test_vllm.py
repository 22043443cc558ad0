"""`vllm:` against a stub that has vLLM's signatures, defaults and limits, and runs the model plainly."""

import os
import sys
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec
from os.path import commonprefix
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from memspan.backbones.transformers.backbone import Transformers
from memspan.backbones.vllm.backbone import Vllm
from memspan.errors import InputError, MemspanError
from tests.backbones.families import compute_one_pass_logits, make_tiny_model, save_model
from tests.backbones.helpers import (
    HISTORY,
    QUESTIONS,
    make_backbone,
    open_context,
    prepend_history,
    summarise_completions,
)


@dataclass
class SamplingParams:
    temperature: float = 1.0
    max_tokens: int = 16
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    detokenize: bool = True


class LLM:
    def __init__(self, model, *, max_model_len, hf_overrides, enable_prefix_caching=False, **settings):
        self.model = AutoModelForCausalLM.from_pretrained(model, **hf_overrides)
        self.window, self.caches_prefixes, self.settings = max_model_len, enable_prefix_caching, settings
        self.batches, self.finished_prompts = [], []
        config = SimpleNamespace(device_config=SimpleNamespace(device_type="cpu"), model_config=self.model)
        self.llm_engine = SimpleNamespace(vllm_config=config)

    def generate(self, prompts, sampling_params, *, use_tqdm=True):
        prompts = [prompt["prompt_token_ids"] for prompt in prompts]
        if max(map(len, prompts)) >= self.window:
            raise ValueError("The decoder prompt is longer than the maximum model length")
        outputs = [self.complete_request(*request) for request in zip(prompts, sampling_params, strict=True)]
        self.batches.append(len(prompts))
        self.finished_prompts += prompts * self.caches_prefixes
        return outputs

    def complete_request(self, prompt, settings):
        reply, generator = [], torch.Generator().manual_seed(settings.seed or len(self.finished_prompts))
        while len(reply) < min(settings.max_tokens, self.window - len(prompt)):
            logits = compute_one_pass_logits(self.model, prompt + reply)
            if settings.temperature:
                logits = (
                    logits / settings.temperature - torch.empty_like(logits).exponential_(generator=generator).log()
                )
            reply.append(int(logits.argmax()))
            if reply[-1] in (settings.stop_token_ids or ()):
                break
        cached_tokens = max(
            (len(commonprefix([prompt, earlier_prompt])) for earlier_prompt in self.finished_prompts), default=0
        )
        return SimpleNamespace(outputs=[SimpleNamespace(token_ids=reply)], num_cached_tokens=cached_tokens // 16 * 16)


@pytest.fixture
def vllm(tiny_llama, monkeypatch):
    package = SimpleNamespace(LLM=LLM, SamplingParams=SamplingParams, __spec__=ModuleSpec("vllm", None))
    monkeypatch.setitem(sys.modules, "vllm", package)

    def make_vllm_backbone(target=tiny_llama, **options):
        backbone = Vllm(target=str(target), **options)
        backbone.prepare()
        return backbone

    return make_vllm_backbone


@pytest.mark.parametrize("options", [{}, {"chat": False}, {"yarn": 4.0}], ids=str)
def test_answers_equal_those_of_transformers_and_go_as_one_batch(vllm, tiny_llama, options):
    backbone, expected = vllm(**options), open_context(make_backbone(Transformers, tiny_llama, **options), HISTORY[:3])
    assert summarise_completions(open_context(backbone, HISTORY[:3]).generate(QUESTIONS)) == summarise_completions(
        expected.generate(QUESTIONS)
    )
    assert backbone.engine.batches == [len(QUESTIONS)]
    assert backbone.engine.settings["generation_config"] == "vllm"


def test_one_prompt_goes_first_to_fill_the_prefix_cache(vllm):
    backbone = vllm()
    first_result, *other_completions = open_context(backbone, HISTORY * 6).generate(
        [replace(question, max_tokens=1) for question in QUESTIONS]
    )
    assert backbone.engine.batches == [1, len(other_completions)]
    assert (first_result.cached_tokens, first_result.work_tokens) == (0, first_result.prompt_tokens + 1)
    assert all(completion.work_tokens < 60 < completion.cached_tokens for completion in other_completions)


def test_one_token_over_the_window_is_overflow_and_is_never_sent(vllm):
    prompt = prepend_history(HISTORY[:2], QUESTIONS[0])
    backbone, longer_prompt = (
        vllm(window=vllm().count_required_tokens(prompt)),
        replace(prompt, max_tokens=prompt.max_tokens + 1),
    )
    assert [completion.status for completion in backbone.generate([longer_prompt])] == ["overflow"]
    assert "engine" not in vars(backbone)
    assert [completion.status for completion in backbone.generate([longer_prompt, prompt])] == ["overflow", "ok"]
    assert backbone.engine.batches == [1]


def test_sampled_replies_repeat_with_their_seed(vllm):
    backbone, prompts = vllm(), [replace(QUESTIONS[0], temperature=2.0, seed=seed) for seed in "ab"]
    first_result = summarise_completions(backbone.generate(prompts))
    assert first_result == summarise_completions(backbone.generate(prompts))
    assert first_result[0] != first_result[1]


def test_the_caches_size_is_predicted_without_starting_the_engine(vllm, tiny_llama):
    backbone, usage = (
        vllm(),
        open_context(make_backbone(Transformers, tiny_llama, dtype="bfloat16"), HISTORY).get_usage(),
    )
    assert backbone.predict_state_bytes(usage.tokens) == usage.state_bytes
    assert "engine" not in vars(backbone)


def test_a_dead_engine_ends_the_run(vllm):
    backbone = vllm()
    backbone.engine.model = None
    with pytest.raises(MemspanError, match="vLLM failed"):
        backbone.generate(QUESTIONS)


def test_windows_that_vllm_cannot_run_are_refused(vllm, tmp_path):
    with pytest.raises(InputError, match="at most 4,096"):
        vllm(window=4097)
    with pytest.raises(InputError, match="add window="):
        vllm(save_model(make_tiny_model("mamba"), tmp_path))


def test_a_missing_package_names_the_extra(vllm, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(InputError, match="pip install vllm"):
        vllm()


def test_a_sweep_sends_all_long_prompts_in_one_call_with_telemetry_off(vllm, tiny_llama, run_sweep, monkeypatch):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS", raising=False)
    batch_sizes = []

    def record_batch(_, prompts, parameters, use_tqdm):
        batch_sizes.append(len(prompts))
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=[40, 2])], num_cached_tokens=0)] * len(prompts)

    monkeypatch.setattr(LLM, "generate", record_batch)
    monkeypatch.setattr(Vllm, "can_write", False)  # so that an incomplete reply is not requested again
    rows = run_sweep(task="needle", strategy="full", model=f"vllm:{tiny_llama}", lengths="1k", streams=40, questions=1)
    assert batch_sizes == [40]
    assert {(row["device"], row["dtype"], row["kernel"]) for row in rows} == {("cpu", "float32", "vllm")}
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
