"""RWKV checkpoints."""
