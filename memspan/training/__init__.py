"""Trains the matched twins."""
