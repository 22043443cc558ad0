"""An offline, rule-based judge for free-text answers."""

from memspan.judges.free_text.verdict import is_correct_response

__all__ = ["is_correct_response"]
