"""Seeded synthetic tasks that generate unbounded histories."""
