"""`hf:` against the library's own generation from a freshly tokenised prompt."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from memspan.backbones.base import Prompt
from memspan.backbones.local import context as local_context
from memspan.backbones.local.attention.kv_engine import KvEngine
from memspan.backbones.local.backbone import LocalBackbone
from memspan.backbones.local.hardware import select_dtype
from memspan.backbones.transformers.backbone import Transformers
from memspan.errors import InputError
from tests.backbones.helpers import (
    HISTORY,
    QUESTIONS,
    make_backbone,
    open_context,
    prepend_history,
    summarise_completions,
)
from tests.tiny_models import generate_small_talk

PASSAGES = [
    Prompt(" ".join(generate_small_talk(sentences, seed=str(sentences))), cue="So", max_tokens=tokens)
    for sentences, tokens in ((22, 5), (9, 8), (30, 2), (1, 7))
]


@pytest.fixture
def generated_tokens(monkeypatch):
    """The tokens of every reply, before they become text."""
    replies, decode = [], local_context.generate_tokens

    def record_replies(*arguments):
        replies.extend(new_replies := decode(*arguments))
        return new_replies

    monkeypatch.setattr(local_context, "generate_tokens", record_replies)
    return replies


@pytest.fixture(scope="module")
def llama(tiny_llama):
    return make_backbone(Transformers, tiny_llama)


@pytest.fixture
def llama_copy(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def load_library_model(backbone):
    model = AutoModelForCausalLM.from_pretrained(backbone.target, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(backbone.target)
    return model, lambda text: tokenizer(text, add_special_tokens=not tokenizer.chat_template).input_ids


def generate_library_replies(backbone, prompts):
    model, encode = load_library_model(backbone)
    replies = []
    for prompt in prompts:
        token_ids = torch.tensor([encode(backbone.render(prompt))])
        output = model.generate(
            token_ids, attention_mask=torch.ones_like(token_ids), do_sample=False, max_new_tokens=prompt.max_tokens
        )
        replies.append((token_ids.shape[1], output[0, token_ids.shape[1] :].tolist()))
    return replies


def check_against_library(backbone, history, questions, generated_tokens):
    completions = open_context(backbone, history).generate(questions)
    expected = generate_library_replies(backbone, [prepend_history(history, question) for question in questions])
    assert isinstance(backbone.engine, KvEngine)
    assert (
        list(zip([completion.prompt_tokens for completion in completions], generated_tokens, strict=True)) == expected
    )
    return completions


SIZES = [{}, {"chunk": 7}, {"chunk": 61, "batch_memory": 20_000}, {"batch_memory": 400_000}]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_short_questions_equal_the_librarys(tiny_llama, sizes, generated_tokens):
    check_against_library(make_backbone(Transformers, tiny_llama, **sizes), HISTORY, QUESTIONS, generated_tokens)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("history", [[], HISTORY[:4]], ids=["alone", "after a history"])
def test_long_prompts_equal_the_librarys(tiny_llama, history, sizes, generated_tokens):
    backbone = make_backbone(Transformers, tiny_llama, **sizes)
    check_against_library(backbone, history, PASSAGES, generated_tokens)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models_answer_as_the_library_does(name, generated_tokens):
    history = [
        "My dog is called Rex. I planted 12",
        "34 tulips in the garden last spring, ",
        "and ",
        "my sister came to see them.\n",
    ]
    history += ["My cat is called Tom. He sleeps all day on the warm stones by the kitchen door.\n"]
    questions = [
        Prompt("Question: What is my dog called?", cue="My dog is called", max_tokens=3),
        Prompt("Question: Who is Tom?", max_tokens=4),
    ]
    completions = check_against_library(
        make_backbone(Transformers, name, chunk=23), history, questions, generated_tokens
    )
    assert completions[0].text.startswith("Rex")


def test_asking_leaves_a_context_unchanged(llama):
    queried_context, idle_context = open_context(llama, HISTORY[:7]), open_context(llama, HISTORY[:7])
    initial_usage, initial_replies = (
        queried_context.get_usage(),
        summarise_completions(queried_context.generate(QUESTIONS)),
    )
    queried_context.generate(PASSAGES)
    queried_context.score(QUESTIONS[:1], ["nobody at all"])
    assert replace(queried_context.get_usage(), seconds=0) == replace(initial_usage, seconds=0)
    assert summarise_completions(queried_context.generate(QUESTIONS[::-1]))[::-1] == initial_replies
    for context in (queried_context, idle_context):
        context.extend("".join(HISTORY[7:]))
    assert (
        summarise_completions(queried_context.generate(QUESTIONS))
        == summarise_completions(idle_context.generate(QUESTIONS))
        != initial_replies
    )


@pytest.mark.parametrize(("history", "prompts"), [(HISTORY, QUESTIONS), ([], PASSAGES)], ids=["short", "long"])
@torch.inference_mode()
def test_log_likelihoods_equal_a_plain_pass(llama, history, prompts):
    replies = ["my sister", "nothing about the garden", "Monday", "no"]
    model, encode = load_library_model(llama)
    expected = []
    for prompt, reply in zip(prompts, replies, strict=True):
        text = llama.render(prepend_history(history, prompt))
        start, token_ids = len(encode(text)), torch.tensor(encode(text + " " * bool(prompt.cue) + reply))
        log_probabilities = model(token_ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
        expected.append(float(log_probabilities.gather(1, token_ids[start:, None]).sum()))
    assert open_context(llama, history).score(prompts, replies) == pytest.approx(expected, abs=2e-4)


def test_one_token_over_the_window_is_overflow(tiny_llama, llama):
    question = QUESTIONS[0]
    required_tokens = llama.count_required_tokens(prepend_history(HISTORY, question))
    backbone = make_backbone(Transformers, tiny_llama, window=required_tokens)
    longer_question = replace(question, max_tokens=question.max_tokens + 1)
    overflow_completion, fitting_completion = open_context(backbone, HISTORY).generate([longer_question, question])
    assert summarise_completions([fitting_completion]) == summarise_completions(
        llama.generate([prepend_history(HISTORY, question)])
    )
    assert summarise_completions([overflow_completion]) == [
        ("overflow", "", required_tokens - question.max_tokens, None)
    ]


def test_a_history_past_the_window_is_counted_but_never_read(tiny_llama):
    backbone = make_backbone(Transformers, tiny_llama, window=64)
    context = backbone.open()
    for piece in HISTORY * 100:
        context.extend(piece)
    tokens = len(backbone.codec.encode_prompt(prepend_history(HISTORY * 100, QUESTIONS[0])))
    assert summarise_completions(context.generate(QUESTIONS[:1])) == [("overflow", "", tokens, None)]
    assert context.score(QUESTIONS[:1], ["no"]) == [None]
    assert context.get_usage().state_bytes == 0
    assert "engine" not in vars(backbone)


def test_a_growing_cache_is_predicted_by_tracing_and_by_measuring(llama):
    usage = open_context(llama, HISTORY).get_usage()
    keys_and_values, layers, heads, head_size, float32 = 2, 2, 2, 16, 4
    assert usage.state_bytes == usage.tokens * keys_and_values * layers * heads * head_size * float32
    assert (
        llama.predict_state_bytes(usage.tokens)
        == LocalBackbone.predict_state_bytes(llama, usage.tokens)
        == usage.state_bytes
    )


def test_the_checkpoints_sampling_settings_do_not_leak(llama, llama_copy):
    settings = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0, "no_repeat_ngram_size": 1}
    GenerationConfig(eos_token_id=2, **settings).save_pretrained(llama_copy)
    assert summarise_completions(make_backbone(Transformers, llama_copy).generate(PASSAGES)) == summarise_completions(
        llama.generate(PASSAGES)
    )


def test_replies_end_at_any_of_the_checkpoints_end_tokens(llama, llama_copy, generated_tokens):
    llama.generate(QUESTIONS[1:2])
    GenerationConfig(eos_token_id=[2, generated_tokens[0][3]]).save_pretrained(llama_copy)
    [completion] = make_backbone(Transformers, llama_copy).generate(QUESTIONS[1:2])
    assert (completion.text, completion.output_tokens) == (llama.codec.decode(generated_tokens[0][:3]).strip(), 4)


def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_batch(llama):
    prompts = [Prompt("Tell me", max_tokens=8, temperature=2.0, seed=seed) for seed in "ab"]
    batched_replies = summarise_completions(llama.generate([*prompts, *QUESTIONS]))[:2]
    assert batched_replies == [summarise_completions(llama.generate([prompt]))[0] for prompt in prompts]
    assert batched_replies[0] != batched_replies[1]


def test_a_bfloat16_checkpoint_runs_in_float32_on_a_cpu(llama_copy):
    AutoModelForCausalLM.from_pretrained(llama_copy, dtype=torch.bfloat16).save_pretrained(llama_copy)
    assert (
        make_backbone(Transformers, llama_copy).engine.model.dtype
        == select_dtype("auto", torch.device("cpu"))
        == torch.float32
    )
    assert make_backbone(Transformers, llama_copy, dtype="bfloat16").key != make_backbone(Transformers, llama_copy).key


def test_logits_that_are_not_finite_are_a_failure_and_not_an_answer(tiny_llama):
    backbone = make_backbone(Transformers, tiny_llama)
    backbone.engine.model.model.norm.weight.fill_(torch.nan)
    assert all(
        completion.status == "error" and "not finite" in completion.error for completion in backbone.generate(QUESTIONS)
    )


def test_missing_weights_are_refused(llama_copy):
    weights = load_file(llama_copy / "model.safetensors")
    del weights["model.layers.1.self_attn.k_proj.weight"]
    save_file({name: weight.clone() for name, weight in weights.items()}, llama_copy / "model.safetensors")
    with pytest.raises(InputError, match="k_proj"):
        make_backbone(Transformers, llama_copy).load()


CUSTOM_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({marker!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_asked_for(llama, llama_copy, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    marker, config = tmp_path / "ran", llama_copy / "config.json"
    (llama_copy / "own.py").write_text(CUSTOM_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "own", "auto_map": classes}))
    with pytest.raises(InputError, match="trust_remote_code=true"):
        make_backbone(Transformers, llama_copy)
    assert not marker.exists()
    trusted_backbone = make_backbone(Transformers, llama_copy, trust_remote_code=True)
    assert summarise_completions(trusted_backbone.generate(QUESTIONS)) == summarise_completions(
        llama.generate(QUESTIONS)
    )
    assert marker.exists()


def test_importing_the_backbones_does_not_import_torch():
    modules = ", ".join(f"memspan.backbones.{kind}.backbone" for kind in ("transformers", "rwkv", "vllm"))
    script = f"import sys, {modules}; print({{'torch', 'transformers'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
