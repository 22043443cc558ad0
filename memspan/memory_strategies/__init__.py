"""Interchangeable memory strategies. None of them has access to gold answers."""
