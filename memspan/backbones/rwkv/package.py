"""RWKV-4, 5 and 6, run by the `rwkv` package. Every process-wide setting that it changes is restored."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from memspan.backbones.local.forking import ForkingEngine, OpaqueCache
from memspan.backbones.local.memory_pressure import is_out_of_memory
from memspan.backbones.rwkv.checkpoint import read_weights
from memspan.errors import InputError, summarise_exception

_MODULE_NAME = "rwkv.model"
_PRECISION_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
# None unsets a variable. The package reads the first group on every forward pass, and the rest while loading.
_FORWARD_ENVIRONMENT = {"RWKV_CUDA_ON": "0"}
_LOAD_ENVIRONMENT = {
    **_FORWARD_ENVIRONMENT,
    "RWKV_JIT_ON": "0",
    "RWKV_V7_ON": None,
    "RWKV_DML_ON": None,
    "RWKV_RESCALE_LAYER": None,
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",  # its `torch.load` call does not pass `weights_only`
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": None,
}


class PackageEngine(ForkingEngine):
    kernel = "rwkv-package"
    has_fixed_state = True

    def __init__(self, model: Any, *engine_arguments: Any) -> None:
        super().__init__(*engine_arguments)
        self._model = model

    def run_model(self, cache: OpaqueCache, tokens: Tensor, positions: Tensor, logit_count: int) -> Tensor:
        with _override_environment(_FORWARD_ENVIRONMENT):
            logits, cache.state = self._model.forward(tokens[0].tolist(), cache.state, full_output=logit_count > 1)
        return logits.view(1, -1, self.vocabulary_size)[:, -logit_count:]


def load_package_model(paths: list[Path], device: torch.device, dtype: torch.dtype) -> Any:
    strategy = f"{device if device.type == 'cuda' else device.type} {_PRECISION_NAMES[dtype]}"
    with _override_environment(_LOAD_ENVIRONMENT), tempfile.TemporaryDirectory() as temporary_directory:
        pth_path = paths[0]
        if pth_path.suffix != ".pth":  # the package reads no other suffix or format
            pth_path = Path(temporary_directory, "model.pth")
            torch.save(read_weights(paths), pth_path)
        try:
            model = _import_package().RWKV(str(pth_path.absolute()), strategy, verbose=False)
            model.forward([0, 0], None)  # a missing weight raises only when it is first used
        except (KeyError, RuntimeError, ValueError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"the rwkv package cannot run {paths[0]}: {summarise_exception(error)}") from error
    return model


def _import_package() -> ModuleType:
    """The environment at import selects the module's classes, so it is not shared with the program's own import."""
    previous_module = sys.modules.pop(_MODULE_NAME, None)
    with _preserve_torch_settings():
        module = import_module(_MODULE_NAME)
    del sys.modules[_MODULE_NAME], sys.modules["rwkv"].model
    if previous_module:
        sys.modules[_MODULE_NAME] = vars(sys.modules["rwkv"])["model"] = previous_module
    return module


@contextmanager
def _preserve_torch_settings() -> Iterator[None]:
    """Restore cuDNN's autotuning and TF32, which the import enables.

    Reading torch's older TF32 flags raises if they disagree with `fp32_precision`, so they are derived from it.
    """
    backends: Any = torch.backends
    operators = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    precisions, is_autotuning = [operator.fp32_precision for operator in operators], backends.cudnn.benchmark
    try:
        yield
    finally:
        cuda_precision, cpu_precision, convolution_precision, _ = precisions
        reduced_precision = "medium" if cpu_precision == "bf16" else "high"
        torch.set_float32_matmul_precision(reduced_precision if cuda_precision == "tf32" else "highest")
        backends.cudnn.allow_tf32, backends.cudnn.benchmark = convolution_precision == "tf32", is_autotuning
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = precision


@contextmanager
def _override_environment(values: Mapping[str, str | None]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in values}
    _update_environment(values)
    try:
        yield
    finally:
        _update_environment(previous_values)


def _update_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
