"""Running out of device memory changes no answer."""

from types import SimpleNamespace

import pytest
import torch

from memspan.backbones.rwkv.backbone import Rwkv
from memspan.backbones.transformers.backbone import Transformers
from memspan.errors import CallFailed, InputError
from tests.backbones.families import make_tiny_model, save_model
from tests.backbones.helpers import HISTORY, QUESTIONS, make_backbone, open_context, summarise_completions

REPLIES = ["Tom", "nothing", "Monday", "no"]


def compute_results(context):
    return summarise_completions(context.generate(QUESTIONS)), context.score(QUESTIONS, REPLIES)


def assert_results_equal(actual, expected):
    assert actual[0] == expected[0]
    assert actual[1] == pytest.approx(expected[1], abs=1e-3)


@pytest.fixture(params=["attention", "hybrid", "rwkv"])
def oom_backbone(request, tiny_llama, tiny_rwkv, tmp_path, monkeypatch):
    """A backbone whose second layer runs out of memory, after the first has advanced, on too many tokens."""
    monkeypatch.setattr("gc.collect", lambda: 0)  # slow, and there is nothing to free
    if request.param == "rwkv":
        backbone = make_backbone(Rwkv, tiny_rwkv, chunk=64, batch_memory=1 << 17)
        layer = backbone.engine.model.blocks[1]
    else:
        directory = tiny_llama if request.param == "attention" else save_model(make_tiny_model("falcon_h1"), tmp_path)
        backbone = make_backbone(Transformers, directory, chunk=64, batch_memory=1 << 20)
        layer = backbone.engine.model.model.layers[1]
    device = SimpleNamespace(max_tokens=10**9, error=torch.OutOfMemoryError("CUDA out of memory."))

    def allocate_activations(_, inputs):
        if inputs[0].shape[:2].numel() > device.max_tokens:
            raise device.error

    layer.register_forward_pre_hook(allocate_activations)
    return backbone, device, compute_results(open_context(backbone, HISTORY[:6]))


@pytest.mark.parametrize("piece_count", [2, 6], ids=["while reading", "while answering"])
def test_running_out_of_memory_halves_the_sizes_for_that_call_only(oom_backbone, piece_count):
    backbone, device, expected_results = oom_backbone
    context = open_context(backbone, HISTORY[:piece_count])
    device.max_tokens = 16
    context.extend("".join(HISTORY[piece_count:6]))
    assert_results_equal(compute_results(context), expected_results)
    assert backbone.engine.limits.chunk == 64


def test_exhausted_retries_raise_and_leave_the_context_valid(oom_backbone):
    backbone, device, expected_results = oom_backbone
    context = open_context(backbone, HISTORY[:3])
    context.extend("".join(HISTORY[3:6]))
    device.max_tokens = 0
    with pytest.raises(CallFailed, match=r"out of memory after 6 retries \(chunk=1, "):
        context.generate(QUESTIONS)
    device.error = RuntimeError("another error")
    with pytest.raises(RuntimeError, match="another error"):
        context.generate(QUESTIONS)
    device.max_tokens = 10**9
    assert_results_equal(compute_results(context), expected_results)


def test_weights_that_do_not_fit_are_an_input_error(tiny_rwkv, monkeypatch):
    def move_to_device(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch.nn.Module, "to", move_to_device)
    with pytest.raises(InputError, match="does not fit in memory"):
        make_backbone(Rwkv, tiny_rwkv).load()
