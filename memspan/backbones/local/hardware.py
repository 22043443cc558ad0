"""Selects a model's device and precision, and sizes its batches from the device's free memory."""

from dataclasses import dataclass
from typing import Self

import psutil
import torch

from memspan.backbones.local.torch_internals import limit_cpu_kernel_caches
from memspan.errors import InputError, summarise_exception

_CPU_CHUNK, _GPU_CHUNK = 512, 8192  # the smallest steps at which matrix products reach their peak rate
_MAX_CPU_MEMORY = 4 << 30  # larger batches gain nothing on a CPU, and a killed run would lose more
# Shares of the free memory. The rest is for activations.
_BATCH_MEMORY_SHARE, _HISTORY_MEMORY_SHARE = 0.4, 0.45


@dataclass(frozen=True)
class BatchLimits:
    chunk: int  # tokens in one forward pass
    batch_memory: int  # bytes that the rows of a batch may add
    history_memory: int  # bytes that the caches of all open histories may take together

    def halve_sizes(self) -> Self:
        return type(self)(max(self.chunk // 2, 1), self.batch_memory // 2, self.history_memory)


def select_device(name: str) -> torch.device:
    limit_cpu_kernel_caches()
    if name == "auto":
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device={name} cannot be used: {summarise_exception(error)}") from error


def select_dtype(name: str, device: torch.device) -> torch.dtype:
    """In 16 bits an answer can depend on which questions share its batch, and most CPUs are slower too."""
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def supports_gpu_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether fused 16-bit kernels can run, which need compute capability 8.0."""
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


def get_device_name(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def measure_batch_limits(device: torch.device, chunk: int | None, batch_memory: int | None) -> BatchLimits:
    """Call this with the weights loaded. A size that is None is chosen for the device."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes = torch.cuda.mem_get_info(device)[0]
    else:
        free_bytes = min(psutil.virtual_memory().available // 2, _MAX_CPU_MEMORY)
    return BatchLimits(
        chunk or (_GPU_CHUNK if device.type == "cuda" else _CPU_CHUNK),
        batch_memory or int(_BATCH_MEMORY_SHARE * free_bytes),
        int(_HISTORY_MEMORY_SHARE * free_bytes),
    )


def synchronize_device(device: torch.device) -> None:
    """Wait for queued kernels, so that their time is charged to the call that launched them."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
