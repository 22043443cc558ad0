"""Transcript rendering and tokenisation."""
