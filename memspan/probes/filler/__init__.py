"""The text between a probe's facts."""
