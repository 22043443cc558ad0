"""RWKV-7's kernel selection and GPU paths: with CPU stubs everywhere, and with the real kernels on a CUDA GPU."""

import sys
from importlib.util import find_spec

import pytest
import torch

from memspan.backbones.local.engine import Continuation
from memspan.backbones.rwkv import fla_kernel
from memspan.backbones.rwkv.backbone import Rwkv
from memspan.errors import InputError
from tests.backbones import fla_stub
from tests.backbones.helpers import QUESTIONS, make_backbone, make_random_tokens, prefill_cache
from tests.backbones.padded_models import assert_batch_equals_reference
from tests.backbones.rwkv_files import make_older_weights
from tests.tiny_models import make_rwkv7_weights

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
requires_fla = pytest.mark.skipif(not find_spec("fla"), reason="flash-linear-attention is not installed")
TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.3}  # the logits' standard deviation is about 1


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    """It has the head size of the published models."""
    path = tmp_path_factory.mktemp("rwkv") / "model.pth"
    torch.save(make_rwkv7_weights(width=128, head_size=64, ranks=(16, 16, 16, 32)), path)
    return path


@pytest.fixture(scope="module")
def reference_model(checkpoint_path):
    return make_backbone(Rwkv, checkpoint_path).engine.model


@pytest.fixture
def supported_device(monkeypatch):
    monkeypatch.setattr(fla_kernel, "supports_gpu_kernels", lambda *_: True)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_fla_stub_equals_torch_kernel(checkpoint_path, reference_model, supported_device, monkeypatch, dtype):
    called_names = fla_stub.install_fla_stub(monkeypatch)
    backbone = make_backbone(Rwkv, checkpoint_path, dtype=dtype)
    assert_batch_equals_reference(backbone.engine, TOLERANCES[dtype], reference_model)
    assert len(called_names) == 8
    assert backbone.generate(QUESTIONS[:1])[0].kernel == "fla"


@pytest.mark.parametrize(
    ("kernel", "is_supported", "is_installed"), [("torch", True, True), ("auto", False, True), ("auto", True, False)]
)
def test_torch_kernel_is_selected(tiny_rwkv, monkeypatch, kernel, is_supported, is_installed):
    called_names = fla_stub.install_fla_stub(monkeypatch)
    monkeypatch.setattr(fla_kernel, "supports_gpu_kernels", lambda *_: is_supported)
    if not is_installed:
        monkeypatch.setitem(sys.modules, "fla", None)
    assert make_backbone(Rwkv, tiny_rwkv, kernel=kernel).generate(QUESTIONS[:1])[0].kernel == "torch"
    assert not called_names


def run_with_transposed_state(*arguments, **options):
    output, state = fla_stub.fused_mul_recurrent_rwkv7(*arguments, **options)
    return output, state.mT


def run_without_initial_state(*arguments, initial_state, **options):
    return fla_stub.fused_mul_recurrent_rwkv7(*arguments, initial_state=torch.zeros_like(initial_state), **options)


def raise_compilation_error(*_, **__):
    raise RuntimeError("PTX compilation failed")


@pytest.mark.parametrize(
    ("operator", "expected_message"),
    [
        (run_with_transposed_state, "logits differ"),
        (run_without_initial_state, "logits differ"),
        (raise_compilation_error, "PTX compilation failed"),
    ],
)
def test_faulty_kernel_raises_input_error(tiny_rwkv, supported_device, monkeypatch, operator, expected_message):
    fla_stub.install_fla_stub(monkeypatch, fused_mul_recurrent_rwkv7=operator)
    with pytest.raises(InputError, match=f"kernel=fla: .*{expected_message}.*kernel=torch"):
        make_backbone(Rwkv, tiny_rwkv).load()


def test_unavailable_fla_kernel_raises_input_error(tiny_rwkv, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="not device=cpu with dtype=float32"):
        make_backbone(Rwkv, tiny_rwkv, kernel="fla").load()
    torch.save(make_older_weights(6), tmp_path / "older.pth")
    with pytest.raises(InputError, match="is RWKV-6"):
        make_backbone(Rwkv, tmp_path / "older.pth", kernel="fla").load()
    monkeypatch.setattr(fla_kernel, "supports_gpu_kernels", lambda *_: True)
    monkeypatch.setitem(sys.modules, "fla.ops.rwkv7", None)
    with pytest.raises(InputError, match="needs flash-linear-attention"):
        make_backbone(Rwkv, tiny_rwkv, kernel="fla").load()


def test_captured_step_updates_state_in_place(tiny_rwkv):
    class RecorderStub:
        def capture_step(self, run_step, tokens):
            captured_row_counts.append(len(tokens))
            return run_step

    engine, captured_row_counts = make_backbone(Rwkv, tiny_rwkv).engine, []
    engine.graph_recorder = RecorderStub()
    assert_batch_equals_reference(engine, tolerance=1e-4)
    assert captured_row_counts == [6, 3]


CUDA_CASES = pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("torch", "float32"),
        ("torch", "bfloat16"),
        pytest.param("fla", "bfloat16", marks=requires_fla),
        pytest.param("fla", "float16", marks=requires_fla),
    ],
)


@requires_cuda
@CUDA_CASES
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_cuda_logits_equal_cpu_logits(checkpoint_path, reference_model, kernel, dtype, cuda_graphs):
    options = {"device": "cuda", "kernel": kernel, "dtype": dtype, "cuda_graphs": cuda_graphs}
    engine = make_backbone(Rwkv, checkpoint_path, **options).engine
    assert engine.kernel == kernel + "+graphs" * cuda_graphs
    assert_batch_equals_reference(engine, TOLERANCES[dtype], reference_model)


@requires_cuda
@CUDA_CASES
@pytest.mark.parametrize("row_count", [1, 3])
def test_cuda_decoding_step_never_synchronises(checkpoint_path, kernel, dtype, row_count):
    engine = make_backbone(Rwkv, checkpoint_path, device="cuda", kernel=kernel, dtype=dtype, cuda_graphs=False).engine
    cache, tokens = prefill_cache(engine, make_random_tokens(70)), torch.full((row_count,), 5, device="cuda")
    with torch.inference_mode():
        batch = engine.start_batch([Continuation(cache, [4], max_new_tokens=4)] * row_count)
        batch.advance(tokens)  # Triton tunes its kernels
        torch.cuda.set_sync_debug_mode("error")
        try:
            logits = batch.advance(tokens)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


@requires_cuda
@pytest.mark.parametrize("version", [4, 6])
def test_older_version_on_cuda_equals_cpu(tmp_path, version):
    torch.save(make_older_weights(version), tmp_path / "model.pth")
    cpu_scores, cuda_scores = (
        make_backbone(Rwkv, tmp_path / "model.pth", device=device, dtype="float32").score(QUESTIONS[:1], ["Tom"])
        for device in ("cpu", "cuda")
    )
    assert cuda_scores == pytest.approx(cpu_scores, abs=1e-3)
