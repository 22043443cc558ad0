"""Parses a chat completion. The client does not validate it, and a server can report a failure with HTTP 200."""

import re
from typing import Any

from memspan.backbones.base import Completion
from memspan.backbones.chat_format import REASONING_BUDGET_ERROR
from memspan.text.replies import remove_wrappers, strip_reasoning

# Providers have their own finish reasons, such as "model_length" and "end_turn". Any other one is a failure.
_LENGTH_REASON_PATTERN = re.compile(r"length|max_?(?:\w+_)?tokens|context_window", re.IGNORECASE)
_STOP_REASON_PATTERN = re.compile(r"stop|eos|eot|end|complete|finish|normal|success|null|none", re.IGNORECASE)


def parse_completion(response: dict[str, Any], template_opens_reasoning: bool) -> Completion:
    """A `reasoning` or `reasoning_content` field is never part of the reply."""
    usage = get_typed_field(response, "usage", dict) or {}
    prompt_tokens = get_typed_field(usage, "prompt_tokens", int)
    output_tokens = get_typed_field(usage, "completion_tokens", int)
    cached_tokens = get_typed_field(usage.get("prompt_tokens_details"), "cached_tokens", int)
    choice = (get_typed_field(response, "choices", list) or [{}])[0]
    message = get_typed_field(choice, "message", dict) or {}
    raw_reply, finish_reason = _get_content_text(message), get_typed_field(choice, "finish_reason", str)
    if finish_reason and _LENGTH_REASON_PATTERN.search(finish_reason):
        finish_reason = "length"
    is_aborted = finish_reason not in (None, "", "length") and not _STOP_REASON_PATTERN.match(finish_reason)

    has_reasoning_field = bool(message.get("reasoning") or message.get("reasoning_content"))
    starts_in_reasoning = template_opens_reasoning and finish_reason == "length" and not has_reasoning_field
    text = (strip_reasoning(raw_reply or "", starts_in_reasoning) or "").strip()
    is_empty, error = not remove_wrappers(text).strip(), None
    if finish_reason == "length" and is_empty:
        error = REASONING_BUDGET_ERROR
    elif is_aborted or is_empty:
        error = f"the server returned no usable text (finish_reason={finish_reason})"
    return Completion(
        text="" if error else text,
        status="error" if error else "ok",
        error=error,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        cached_tokens=cached_tokens,
        reasoning_tokens=get_typed_field(usage.get("completion_tokens_details"), "reasoning_tokens", int),
        work_tokens=max((prompt_tokens or 0) - (cached_tokens or 0), 0) + (output_tokens or 0),
        raw_reply=raw_reply,
        finish_reason=finish_reason,
    )


def get_typed_field(json_value: Any, field_name: str, expected_type: type) -> Any:
    value = json_value.get(field_name) if isinstance(json_value, dict) else None
    return value if isinstance(value, expected_type) else None


def _get_content_text(message: dict[str, Any]) -> str | None:
    """`content` is a string, or a list of parts in which reasoning has a type other than "text"."""
    if parts := get_typed_field(message, "content", list):
        text_parts = (part for part in parts if get_typed_field(part, "type", str) == "text")
        return "".join(get_typed_field(part, "text", str) or "" for part in text_parts)
    return get_typed_field(message, "content", str)
