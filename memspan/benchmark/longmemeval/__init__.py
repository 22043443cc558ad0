"""LongMemEval: its files, its histories at any length, and its retrieval metrics."""
