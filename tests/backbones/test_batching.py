"""Batches across histories give the results of one history at a time, on every device that is present."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from memspan.backbones.base import Prompt
from memspan.backbones.local.attention.kv_engine import KvEngine
from memspan.backbones.local.load_check import compute_decoded_logits
from memspan.backbones.transformers.backbone import Transformers
from memspan.inference.scheduler import BatchScheduler
from tests.backbones.families import compute_one_pass_logits, make_tiny_model, save_model
from tests.backbones.helpers import (
    HISTORY,
    get_max_abs_error,
    make_backbone,
    make_random_tokens,
    open_context,
    requires_cuda,
    summarise_completions,
)

PLACEMENTS = [
    ("cpu", "float32"),
    pytest.param("cuda", "float32", marks=requires_cuda),
    pytest.param("cuda", "bfloat16", marks=requires_cuda),
]


@pytest.fixture
def recorded_batches(monkeypatch):
    """For each decoding batch, the number of distinct histories among its rows."""
    history_counts, start_batch = [], KvEngine.start_batch

    def record_batch(engine, rows):
        history_counts.append(len({id(row.cache) for row in rows}))
        return start_batch(engine, rows)

    monkeypatch.setattr(KvEngine, "start_batch", record_batch)
    monkeypatch.setattr(Transformers, "can_write", False)  # so that an incomplete reply is not requested again
    return history_counts


@pytest.mark.parametrize(("device", "dtype"), PLACEMENTS)
@pytest.mark.parametrize("seed", range(4))
@torch.inference_mode()
def test_random_batches_give_the_logits_of_one_pass(tiny_llama, device, dtype, seed):
    rng, model = random.Random(seed), AutoModelForCausalLM.from_pretrained(tiny_llama)
    sizes = {"chunk": rng.choice([5, 64, 512]), "batch_memory": rng.choice([200_000, 1 << 30]) if seed else 1 << 30}
    engine = make_backbone(Transformers, tiny_llama, device=device, dtype=dtype, **sizes).engine
    histories = [make_random_tokens(length, seed=length) for length in (0, 1, rng.randrange(2, 99), 300)]
    caches = [engine.create_cache() for _ in histories]
    for half in (slice(None, 40), slice(40, None)):
        engine.prefill(caches, [history[half] for history in histories])
    history_indices = [rng.randrange(len(histories)) for _ in range(9)] if seed else [0, 1, 2, 3, 3]
    suffixes = [[5, 6, *make_random_tokens(rng.choice([9, 30, 200]), seed=row)] for row in range(len(history_indices))]
    actual_logits = compute_decoded_logits(engine, [caches[index] for index in history_indices], suffixes, step_count=9)
    expected_logits = torch.stack(
        [
            compute_one_pass_logits(model, histories[index] + suffix)
            for index, suffix in zip(history_indices, suffixes, strict=True)
        ]
    )
    tolerance = 1e-4 if dtype == "float32" else 0.25 * float(expected_logits.std())
    assert get_max_abs_error(actual_logits.cpu(), expected_logits) < tolerance


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_long_replies_of_unequal_length_equal_the_librarys_cache(tiny_llama, device):
    """The rows outgrow their buffer and finish at different steps, which on CUDA replaces the graph."""
    prompts = [
        Prompt(f"Question {index}?", max_tokens=max_tokens, stop=stop)
        for index, (max_tokens, stop) in enumerate([(3, ()), (20, ()), (21, ("e",)), (50, ()), (140, ()), (150, ())])
    ]
    completions, expected_completions = (
        open_context(make_backbone(Transformers, tiny_llama, dtype="float32", **options), HISTORY[:3]).generate(prompts)
        for options in ({"device": device}, {"kernel": "library"})
    )
    assert summarise_completions(completions) == summarise_completions(expected_completions)
    assert max(completion.output_tokens for completion in completions) > 130
    assert completions[0].kernel.endswith("+graphs") == (device == "cuda")


@requires_cuda
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "qwen3_moe", "mamba2", "falcon_h1", "gemma3_text"])
def test_families_answer_on_cuda_as_on_a_cpu(family, tmp_path):
    expert_settings = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    directory = save_model(make_tiny_model(family, **(expert_settings if "moe" in family else {})), tmp_path)
    prompts = [Prompt("Question: who" + "?" * count, max_tokens=12) for count in (1, 4, 9)]
    completions = {
        (device, dtype): open_context(
            make_backbone(Transformers, directory, device=device, dtype=dtype), HISTORY
        ).generate(prompts)
        for device, dtype in [("cpu", "float32"), ("cuda", "float32"), ("cuda", "auto")]
    }
    assert summarise_completions(completions["cuda", "float32"]) == summarise_completions(completions["cpu", "float32"])
    assert {(completion.status, completion.dtype) for completion in completions["cuda", "auto"]} == {("ok", "bfloat16")}


@pytest.mark.parametrize("strategy", ["full", "truncate,window=200"])
def test_a_sweep_batches_histories_and_answers_as_it_does_unbatched(strategy, tiny_llama, run_sweep, recorded_batches):
    model = f"hf:{tiny_llama},device=cpu"
    settings = {"strategy": strategy, "model": model, "streams": 4, "questions": 4}
    settings |= {"task": "needle,every=32", "lengths": "256,384"}
    batched_rows = run_sweep(**settings)
    assert max(recorded_batches) == 4
    recorded_batches.clear()
    unbatched_rows = run_sweep(**settings, workers=1)
    assert max(recorded_batches) == 1
    columns = ("raw_reply", "status", "prompt_tokens", "read_tokens", "write_tokens", "memory_bytes", "device", "dtype")
    assert [[row[column] for column in columns] for row in batched_rows] == [
        [row[column] for column in columns] for row in unbatched_rows
    ]
    assert {(row["device"], row["dtype"]) for row in batched_rows} == {("cpu", "float32")}


def test_open_histories_are_limited_by_device_memory(tiny_llama, run_sweep, recorded_batches, monkeypatch):
    measure_limits, bytes_per_token = Transformers.measure_limits, 512
    monkeypatch.setattr(
        Transformers,
        "measure_limits",
        lambda backbone: replace(measure_limits(backbone), history_memory=1100 * bytes_per_token),
    )
    rows = run_sweep(
        task="needle", strategy="full", model=f"hf:{tiny_llama},device=cpu", lengths="256,512", streams=5, questions=1
    )
    assert (len(rows), max(recorded_batches)) == (10, 2)


def test_rows_with_long_replies_stay_within_batch_memory(tiny_llama, monkeypatch):
    buffers, create_row_buffer, batch_memory = [], KvEngine.create_row_buffer, 400_000
    backbone = make_backbone(Transformers, tiny_llama, batch_memory=batch_memory)
    backbone.load()
    monkeypatch.setattr(
        KvEngine, "create_row_buffer", lambda *arguments: buffers.append(create_row_buffer(*arguments)) or buffers[-1]
    )
    backbone.generate([Prompt(f"Question {index}?", max_tokens=370) for index in range(3)])
    buffer_sizes = [sum(tensor.nbytes for layer in buffer.layers.values() for tensor in layer) for buffer in buffers]
    assert len(buffer_sizes) == 2
    assert 370 * backbone.engine.bytes_per_token < max(buffer_sizes) <= 1.1 * batch_memory


def test_added_questions_are_not_charged_for_the_history(tiny_llama, run_sweep, recorded_batches, tmp_path):
    settings = {"task": "needle", "strategy": "full", "model": f"hf:{tiny_llama}", "lengths": 512, "streams": 1}
    run_sweep(**settings, questions=1, out=tmp_path / "widened")
    rows = run_sweep(**settings, questions=2, out=tmp_path / "widened")
    assert len(rows) == 2
    assert all(row["read_tokens"] < row["write_tokens"] / 4 for row in rows)


def test_an_invalid_request_fails_only_its_own_episode(tiny_llama):
    backbone, scheduler, results = make_backbone(Transformers, tiny_llama), BatchScheduler(2), {}

    def run_episode(name, prompt):
        try:
            results[name] = next(scheduler.generate(backbone, [prompt]))[0].status
        except TypeError:
            results[name] = "TypeError"

    prompts = {"valid": Prompt("Who?", max_tokens=2), "invalid": Prompt("Who?", max_tokens=2, stop=["a"])}
    scheduler.run(partial(run_episode, *item) for item in prompts.items())
    assert results == {"valid": "ok", "invalid": "TypeError"}
