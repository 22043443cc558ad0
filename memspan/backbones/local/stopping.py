"""Ends a reply at the same token however many more were generated before its stop string was noticed."""

from bisect import bisect_left
from collections.abc import Sequence

from memspan.backbones.base import Prompt
from memspan.backbones.local.codec import Codec


def truncate_tokens_at_stop(codec: Codec, prompt: Prompt, tokens: Sequence[int]) -> list[int]:
    """Return the shortest prefix of `tokens` that contains a stop string, or all of them."""
    lengths = range(1, len(tokens))
    return list(tokens[: 1 + bisect_left(lengths, True, key=lambda length: codec.has_stopped(prompt, tokens[:length]))])
