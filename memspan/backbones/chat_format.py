"""Formats a user message for a model, and escapes control tokens in its text."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from memspan.backbones.base import Prompt, truncate_at_stop
from memspan.text.replies import skip_leading_reasoning, strip_reasoning

REASONING_BUDGET_ERROR = "the model reached its output token limit while reasoning; increase thinking="
_ANSWER_PREFIX = "Answer:"
_ZERO_WIDTH_SPACE = "\u200b"
_MAX_MARKER_LENGTH = 128  # characters


def make_token_escaper(pattern: str) -> Callable[[str], str]:
    """Returns a function that inserts a zero-width space into each match, so that it is not a control token."""
    regex = re.compile(pattern)
    return lambda text: regex.sub(lambda match: match[0][0] + _ZERO_WIDTH_SPACE + match[0][1:], text)


def build_alternation_pattern(markers: Iterable[str]) -> str:
    sorted_markers = sorted({marker for marker in markers if len(marker) > 1}, key=len, reverse=True)
    return "|".join(map(re.escape, sorted_markers)) or "(?!)"


def append_cue_instruction(prompt: Prompt) -> str:
    """Returns the user message for a model whose reply cannot be prefilled with `prompt.cue`."""
    return f"{prompt.text}\nReply briefly, by completing this: {prompt.cue}" if prompt.cue else prompt.text


@dataclass(frozen=True)
class ChatFormat:
    """A chat template, split around the one user message."""

    head: str
    tail: str
    reply_separator: str = ""  # between `tail` and the reply
    escape_tokens: Callable[[str], str] = str
    stop: tuple[str, ...] = ()
    reasoning_budget: int = 0  # the token budget for reasoning before the reply
    starts_in_reasoning: bool = False  # `tail` opens a reasoning block

    def get_stable_prefix_length(self, text: str) -> int:
        """Returns the length of a prefix of `text` whose escaping does not depend on subsequent text."""
        words, margin = text.rsplit(maxsplit=1), _MAX_MARKER_LENGTH
        if words and len(words[-1]) > 3 * margin:  # split text without whitespace between two markers
            end_index = len(text.rstrip())
            for split_index in range(end_index - margin, end_index - 2 * margin, -1):
                left_text, right_text = (
                    text[split_index - margin : split_index],
                    text[split_index : split_index + margin],
                )
                if self.escape_tokens(left_text) + self.escape_tokens(right_text) == self.escape_tokens(
                    left_text + right_text
                ):
                    return split_index
        return len(words[0]) if len(words) > 1 else 0

    def render_suffix(self, prompt: Prompt, pending_text: str = "") -> str:
        """Renders the text after the shared prefix. `pending_text` is the end of that prefix, not yet escaped."""
        if self.reasoning_budget:
            return self.escape_tokens(pending_text + append_cue_instruction(prompt)) + self.tail
        cue = self.reply_separator + self.escape_tokens(prompt.cue) if prompt.cue else ""
        if self.tail.endswith(_ANSWER_PREFIX):  # RULER's and HELMET's cues already start with this prefix
            cue = cue.removeprefix(self.reply_separator + _ANSWER_PREFIX)
        return self.escape_tokens(pending_text + prompt.text) + self.tail + cue

    def get_reply_budget(self, prompt: Prompt) -> int:
        return prompt.max_tokens + self.reasoning_budget

    def extract_reply(self, generated_text: str, prompt: Prompt) -> tuple[str | None, bool]:
        """Returns the reply (None inside a reasoning block) and whether a stop sequence was reached.

        Once a stop sequence is reached, it is reached in every extension of `generated_text`.
        """
        # Without a cue, the model generates `reply_separator` itself.
        text = generated_text if prompt.cue else generated_text.removeprefix(self.reply_separator.strip())
        reply = skip_leading_reasoning(text, self.starts_in_reasoning)
        if reply is None:
            return None, False
        reply, has_stop = truncate_at_stop(reply, self.stop if self.reasoning_budget else prompt.stop + self.stop)
        answer = strip_reasoning(reply)
        return None if answer is None else answer.strip(), has_stop

    def render_continuation(self, prompt: Prompt, reply: str) -> str:
        return (" " if prompt.cue else self.reply_separator) + self.escape_tokens(reply)


def make_plain_format(escape_tokens: Callable[[str], str] = str) -> ChatFormat:
    """Returns the format for base models. Its stop sequences prevent them from generating another question."""
    return ChatFormat("", f"\n{_ANSWER_PREFIX}", " ", escape_tokens, ("\nQuestion:", "\nExample:", "\nDate:"))
