"""Schedules and records model calls."""
