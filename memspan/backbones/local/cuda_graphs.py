"""Replays a decoding step as one CUDA graph, which removes the cost of launching its kernels from Python."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

type Step = Callable[[Tensor], Tensor]

# Capturing costs about two eager steps, so short replies never pay for it.
EAGER_STEPS_BEFORE_CAPTURE = 3


class GraphRecorder:
    """Captures graphs into one memory pool. Only the graph captured last may be replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._last_graph: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def capture_step(self, run_step: Step, tokens: Tensor) -> Step:
        """Record `run_step`, without running it. It must update its state in place, in tensors of fixed shape."""
        graph, static_tokens = torch.cuda.CUDAGraph(), tokens.clone()
        # `torch.cuda.graph` would also synchronise and empty the allocator's cache at every capture.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph.capture_begin(pool=self._last_graph.pool() if self._last_graph else None)
            try:
                static_logits = run_step(static_tokens)
            finally:
                graph.capture_end()
        self._last_graph = graph

        def replay_step(tokens: Tensor) -> Tensor:
            static_tokens.copy_(tokens)
            graph.replay()
            return static_logits

        return replay_step


def is_capturable(run_step: Callable[[], object]) -> bool:
    """Return whether a step never waits for the host, as expert routing and length-dependent RoPE do."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run_step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return not any("called a synchronizing" in str(warning.message) for warning in caught_warnings)
