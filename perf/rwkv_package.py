"""Loads RWKV-7 in the `rwkv` package, which reads its settings from the environment when it is first imported."""

import io
import os
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch


def load_package_model(path: Path, strategy: str, use_cuda_kernel: bool = False) -> Any:
    """The package's RWKV-7 uses TorchScript. Where torch has removed that, it runs eagerly."""
    os.environ |= {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0", "RWKV_CUDA_ON": str(int(use_cuda_kernel))}
    with redirect_stdout(io.StringIO()), ExitStack() as stack:
        if not hasattr(torch.jit, "script_method"):
            decorators: dict[str, Any] = dict.fromkeys(["script", "script_method"], lambda function: function)
            stack.enter_context(patch.multiple(torch.jit, create=True, ScriptModule=torch.nn.Module, **decorators))
        from rwkv.model import RWKV

        torch.backends.cuda.matmul.allow_tf32 = False  # importing it turned this on
        return RWKV(str(path.with_suffix("")), strategy)
