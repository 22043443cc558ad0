"""Attention over a shared history with no mask: its kernels, its KV cache and its engine."""
