"""Parses a RULER prompt. The patterns also match files generated with --remove_newline_tab."""

import re
from typing import NamedTuple

OTHER_FAMILY = "other"
_HEAD_CHARACTERS = 1000  # the prefix that is searched for an instruction, and for a chat template
_TAIL_CHARACTERS = 4000  # the suffix that is searched for a question
_QA_PATTERN = r"Answer the question based on the given documents\.(?: Only give me the answer[^.]*\.)?"
_INSTRUCTION_PATTERNS = {
    "niah": r"(?:A|Some) special magic \w+ (?:is|are) hidden within the following text\.(?:[^\n]{0,99}?afterwards\.)?",
    "vt": r"Memorize and track the chain\(s\) of variable assignment hidden in the following text\.",
    "cwe": r"Below is a numbered list of words\.(?:[^\n]{0,150}?most often\.)?",
    "fwe": r"Read the following coded text[^.]*\.(?: Find the [^.]*\.)?",
    "qa": _QA_PATTERN + r"(?:\s+The following are given documents\.)?",
}
_NIAH_QUESTION_START = r"(?=What (?:is|are all) the special magic )"
_LABELLED_QUESTION_START = rf"(?:{_QA_PATTERN}\s+)?Question: "
_FALLBACK_QUESTION_STARTS = (r"\n\s*(?=\S)", r"(?<=[.!?]) (?=\S)")  # the last line, or else the last sentence
# Older generators leave the answer prefix at the end of `input`.
_CUE_SEPARATOR = re.compile(r"(?<=[?.])\s+(?=The special magic )|\s+(?=Answer:)")
_CHAT_TEMPLATE_TOKEN = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|\[/?INST\]|\[gMASK\]|<(?:(?:start|end)_of_turn|SPECIAL_\d+|extra_id_\d+)>"
)
_ASSISTANT_LABEL = re.compile(r"\b(?:ASSISTANT|Assistant|AI|Bot|GPT)\s?:|(?m:^#+ (?:Response|Assistant)\b)")


class ParsedPrompt(NamedTuple):
    family: str
    example: str
    instruction: str
    haystack: str
    question: str
    cue: str


def parse_prompt(prompt: str, answer_prefix: str) -> ParsedPrompt:
    """Raise ValueError if `prompt` has a chat template or no question."""
    prompt = prompt.strip()
    head = prompt[:_HEAD_CHARACTERS]
    family = next((name for name, pattern in _INSTRUCTION_PATTERNS.items() if re.search(pattern, head)), OTHER_FAMILY)
    body, question = _split_question(prompt, family)
    if wrapper := _find_chat_wrapper(head, f"{question}\n{answer_prefix}", family):
        raise ValueError(
            f"input is wrapped in a chat template ({wrapper[:40]!r}), and memspan applies each model's template "
            "itself; generate the file with --model_template_type base"
        )
    cue = answer_prefix.strip()
    if cue:
        question = question.removesuffix(cue).rstrip()
    elif match := _CUE_SEPARATOR.search(question):
        question, cue = question[: match.start()], question[match.end() :]
    # A worked example starts with the same instruction, so the haystack follows the last match.
    instruction_matches = list(re.finditer(_INSTRUCTION_PATTERNS[family], body)) if family != OTHER_FAMILY else []
    if not instruction_matches:
        return ParsedPrompt(OTHER_FAMILY, "", "", body, question, cue)
    last_match = instruction_matches[-1]
    example, haystack = body[: last_match.start()].strip(), body[last_match.end() :].strip()
    return ParsedPrompt(family, example, last_match[0], haystack, question, cue)


def _find_chat_wrapper(head: str, suffix: str, family: str) -> str:
    """Return a part of the chat template around a prompt, or "". The haystack is not searched: it may quote chats."""
    for pattern, text in (
        (_CHAT_TEMPLATE_TOKEN, head.partition("\n")[0]),
        (_CHAT_TEMPLATE_TOKEN, suffix),
        (_ASSISTANT_LABEL, suffix),
    ):
        if match := pattern.search(text):
            return match[0]
    # RULER's prompts and worked examples start with the instruction, so preceding text belongs to a template.
    return "" if family == OTHER_FAMILY else re.split(_INSTRUCTION_PATTERNS[family], head, maxsplit=1)[0].strip()


def _split_question(prompt: str, family: str) -> tuple[str, str]:
    """Return the text before the question, and the question."""
    family_pattern = _NIAH_QUESTION_START if family == "niah" else _LABELLED_QUESTION_START
    patterns = _FALLBACK_QUESTION_STARTS if family == OTHER_FAMILY else (family_pattern, *_FALLBACK_QUESTION_STARTS)
    for pattern in patterns:
        if matches := list(re.compile(pattern).finditer(prompt, max(len(prompt) - _TAIL_CHARACTERS, 0))):
            return prompt[: matches[-1].start()].rstrip(), prompt[matches[-1].end() :].removeprefix("Question: ")
    raise ValueError("input does not end in a question; put the question on a separate last line")
