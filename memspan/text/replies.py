"""Separates the answer in a model's raw reply from its reasoning."""

import re

REASONING_START, REASONING_END = "<think>", "</think>"
_BLOCK_NAME = r"(?:seed:)?(?:think(?:ing)?|thoughts?|reasoning|analysis|scratchpad)"
_OPENING_BRACKET, _CLOSING_BRACKET = r"(?:<\|?|\u25c1)", r"(?:\|?>|\u25b7)"
# Tags such as <think> and <|START_THINKING|>, Magistral's tags, Gemma 4's thought channel, and gpt-oss's analysis
# channel. gpt-oss's channel markers are control tokens, so a server that skips those sends "analysis...assistantfinal".
_START_PATTERN = re.compile(
    rf"(?i:{_OPENING_BRACKET}(?:(?:start|begin|beginning)_(?:of_)?)?{_BLOCK_NAME}{_CLOSING_BRACKET})"
    r"|\[THINK\]|<\|channel>thought|<\|channel\|>\s*(?:analysis|commentary)|\A\s*analysis(?=[A-Z])"
)
_END_PATTERN = re.compile(
    rf"(?i:{_OPENING_BRACKET}(?:/|end_(?:of_)?){_BLOCK_NAME}{_CLOSING_BRACKET})"
    r"|\[/THINK\]|<channel\|>|<\|channel\|>\s*final\s*<\|message\|>|assistantfinal|\[BEGIN FINAL RESPONSE\]"
)
# Control tokens that a server left in the text, tags around an answer, and zero-width characters.
_WRAPPER_PATTERN = re.compile(
    r"<[|\uff5c][^\s<>]{1,40}[|\uff5c]>|</s>|<end_of_turn>|</?(?:final_)?answer>|\[END FINAL RESPONSE\]|[\u200b\ufeff]"
)


def remove_wrappers(text: str) -> str:
    """Returns `text` without markup that is never part of an answer. Call it after `strip_reasoning`."""
    return _WRAPPER_PATTERN.sub("", text)


def is_inside_reasoning(text: str) -> bool:
    """Return whether `text` ends inside a reasoning block."""
    return bool(_START_PATTERN.search(_END_PATTERN.split(text)[-1]))


def skip_leading_reasoning(text: str, starts_in_reasoning: bool = False) -> str | None:
    """Returns the text after the block that `text` starts with, if any, or None if that block is unterminated."""
    if not (starts_in_reasoning or _START_PATTERN.match(text.lstrip())):
        return text
    end_match = _END_PATTERN.search(text)
    return text[end_match.end() :] if end_match else None


def strip_reasoning(text: str, starts_in_reasoning: bool = False) -> str | None:
    """Returns `text` without its reasoning blocks, or None if it ends inside one before any other text.

    An end marker with no start marker closes a block that the chat template opened.
    """
    *closed_parts, last_part = _END_PATTERN.split(text)
    if starts_in_reasoning and not closed_parts:
        return None
    answer, *unterminated = _START_PATTERN.split(last_part, maxsplit=1)
    if not answer.strip():  # the answer may precede a block
        parts = (_START_PATTERN.split(part, maxsplit=1) for part in closed_parts)
        answer = "".join(part[0] for part in parts if len(part) > 1) or answer
    return None if unterminated and not answer.strip() else answer
