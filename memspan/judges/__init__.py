"""Judges: rules that need no model, and a model with rubrics."""
