"""Recovers from running out of device memory."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from memspan.backbones.local.engine import Engine
from memspan.errors import CallFailed

_MAX_RETRIES = 6


def retry_on_oom[Result](engine: Engine[Any], run_call: Callable[[], Result]) -> Result:
    """Repeat `run_call` with `chunk` and `batch_memory` halved until it fits. The next call starts at full size."""
    original_limits = engine.limits
    try:
        for _ in range(_MAX_RETRIES + 1):
            attempted_limits = engine.limits
            try:
                return run_call()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # The traceback refers to the failed attempt's tensors until the handler ends.
            gc.collect()
            torch.cuda.empty_cache()
            engine.limits = engine.limits.halve_sizes()
    finally:
        engine.limits = original_limits
    raise CallFailed(
        f"out of memory after {_MAX_RETRIES} retries "
        f"(chunk={attempted_limits.chunk}, batch_memory={attempted_limits.batch_memory})"
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception type of its own."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error) for phrase in ("out of memory", "can't allocate memory")
    )
