"""Extracts the answer from a raw reply. It never sees the gold answer, only the form that an answer has."""

import re
from dataclasses import dataclass
from itertools import takewhile

from memspan.text.markers import ANSWER_LABEL, FINAL_ANSWER, INFERENCE, LABEL_END
from memspan.text.replies import remove_wrappers, strip_reasoning

_DECORATION = " \t\r\n*_`"
# The text between a cue or a label and the answer.
_SEPARATOR = r"(?:```[a-z]+$|```[a-z]+\n|[\s*_`:\u2026\u2013\u2014]|\.(?!\d)|>(?=\s))*"
_LABEL = rf"(?:the |my )?(?:final |short )?{ANSWER_LABEL}|(?:result|conclusion){LABEL_END}"
_CLAUSE_START = rf"(?:^|(?<=[.,:;!?>])|\b{INFERENCE})[ #*_`\"']{{0,8}}"
_CONCLUSION_PATTERN = re.compile(rf"(?:^|(?<=[.!?] ))[*_]*{INFERENCE},?", re.I | re.M)
_RETRACTION_PATTERN = re.compile(
    r"(?<=[.!?\n])[ *_]*(?:(?:oh|but|sorry),? )?"
    r"(?:wait\W{1,3}no|no\W{1,3}wait|correction|scratch that|my mistake)[*_]*[,.:!][ *_]*",
    re.IGNORECASE,
)
_ABSTENTION_PATTERN = re.compile(r"I (?:do not|don['\u2019]t) (?:know|recall|remember)")
_LIST_MARKER_PATTERN = re.compile(r"\s*(?:[-*\u2022]\s|\d{1,2}[.)]\s)")
_LIST_START_PATTERN = re.compile(r"[-*\u2022]\s|1(?:[.)]\s|\.?$)")
_PREAMBLE_PATTERN = re.compile(
    r"#|(?:sure|certainly|absolutely|of course|ok(?:ay)?|alright|well|hmm+|wait|no (?:problem|worries)|hi|hello|thanks?"
    r"|(?:good|great) question|happy to|let(?:'s| me| us)|i|we|you|here|step|first|to (?:answer|find|determine)"
    r"|thinking|reasoning|analy[sz]\w+|looking|checking|based on|according to|the (?:user|question))\b",
    re.IGNORECASE,
)
# A base model's reply ends where it starts to generate the next question.
_NEXT_QUESTION_PATTERN = re.compile(r"\n(?:Question|Example|Date):\W*\Z")
_CODE_CONTINUATION_PATTERN = re.compile(r" ?:\s*```[\w+]*\n([^\n]+)\n")
_MIN_RUN_ON_CHARACTERS = 100  # a reply that is cut this far into its answer's sentence has given the answer


@dataclass(frozen=True)
class AnswerFormat:
    """A question with a `cue` or a `stop` has a short answer. Otherwise the whole reply is the answer."""

    cue: str = ""
    stop: tuple[str, ...] = ()  # these end the answer, wherever in the reply it starts
    value_pattern: str = ""  # matches every candidate value, right or wrong

    def extract_answer(self, raw_reply: str, is_cut: bool) -> str | None:
        """Return None if the reply has no answer. `is_cut` means that it reached its token limit."""
        reply = _clean_reply(raw_reply)
        if is_cut:
            answer = self.find_code_answer(raw_reply) or self._extract_from_cut_reply(reply)
            return answer.strip() if answer and _has_word(self._remove_lead_in(answer)) else None
        if self._is_announcement(reply):
            return None
        if not _has_word(self._remove_lead_in(reply)):  # a placeholder such as "???" is a wrong answer
            return reply.strip()
        return (self._extract_from_complete_reply(self._remove_retracted_text(reply)) if self.stop else reply).strip()

    def starts_with_answer(self, raw_reply: str) -> bool:
        """Return whether the reply's first sentence is its answer, and not a preamble or the start of a list."""
        reply = _clean_reply(raw_reply)
        body = self._remove_lead_in(reply)
        sentence = self._split_sentence(body)[0].strip(_DECORATION).lstrip("\"'([$")
        if not sentence[:1].isalnum() or sentence.endswith(":") or _PREAMBLE_PATTERN.match(sentence):
            return False
        if self.stop and _LIST_START_PATTERN.match(body):
            return False
        if sentence[0].islower() or self._starts_with_value(sentence):
            return True
        return bool(self.cue) and (sentence[0].isdigit() or self.cue.endswith(":"))

    def has_complete_answer(self, raw_reply: str) -> bool:
        """Return whether a reply that reached its token limit gave its whole answer before that."""
        if not self.starts_with_answer(raw_reply):
            return False
        reply = _clean_reply(raw_reply)
        body = self._remove_lead_in(reply)
        sentence, is_terminated = self._split_sentence(body)
        if not self.stop:  # the benchmark defines its score on the first tokens after the cue
            return is_terminated or body == reply.lstrip()
        return is_terminated or (not self.cue and self._starts_with_value(sentence))

    def find_code_answer(self, raw_reply: str) -> str | None:
        """Return the start of a code block that completes the cue after a colon, or None if it is cut inside a value.

        Such a block is the model's answer and not a preamble: small models generate programs there.
        """
        match = _CODE_CONTINUATION_PATTERN.match(raw_reply)
        if not (match and self.cue and self.value_pattern):
            return None
        line = match[1].strip()
        if not _has_word(line) or _PREAMBLE_PATTERN.match(line.lstrip("# ")):
            return None
        complete_text = re.sub(r"\b\w+\Z", "", raw_reply[match.start(1) :])
        if self._has_value(complete_text):
            return complete_text
        return None if self._has_value(raw_reply) else line

    def _is_announcement(self, reply: str) -> bool:
        """Return whether `reply` is empty, or only introduces an answer that does not follow."""
        if re.fullmatch(rf"[\s*`#:]*(?:(?:{self._get_lead_in_pattern(reply)})[\s*`#:]*)*", reply, re.IGNORECASE):
            return True
        line = reply.strip(_DECORATION)
        return line.endswith(":") and "\n" not in line and not self._has_value(line)

    def _remove_retracted_text(self, reply: str) -> str:
        """Return the text after the last self-correction, such as "Wait, no", if that text has a value."""
        correction = _RETRACTION_PATTERN.split(reply)[-1]
        return correction if self._has_value(correction) else reply

    def _extract_from_cut_reply(self, reply: str) -> str | None:
        """Only a leading answer counts: any later text may be reasoning that has no tags."""
        if not (self.cue or self.stop):
            return None
        sentence, is_terminated = self._split_sentence(self._remove_lead_in(reply))
        is_run_on = len(sentence) >= _MIN_RUN_ON_CHARACTERS and self._starts_with_value(sentence)
        # A reply that starts with a space continues the prompt's own last sentence, as does one that restates the cue.
        follows_cue = reply.startswith(" ") or bool(self.cue and reply.lstrip().startswith(self.cue))
        is_continuation = follows_cue and is_terminated and not _PREAMBLE_PATTERN.match(sentence)
        is_abstention = is_terminated and _ABSTENTION_PATTERN.fullmatch(sentence)
        is_statement = is_abstention or (is_continuation and self._is_statement(sentence))
        if self.has_complete_answer(reply) or is_run_on or is_statement:
            return sentence.strip(_DECORATION) if self.stop else reply
        return None

    def _extract_from_complete_reply(self, reply: str) -> str:
        has_final_answer = self._has_value("".join(re.split(FINAL_ANSWER, reply.lower(), maxsplit=1)[1:]))
        if self.starts_with_answer(reply) and not has_final_answer:
            answer = self._take_answer(self._remove_lead_in(reply))
            if self._has_value(answer) or not self._has_value(reply):
                return answer
        statement_pattern = re.compile(rf"{_CLAUSE_START}(?:{self._get_lead_in_pattern(reply)})", re.I | re.M)
        for pattern in (statement_pattern, _CONCLUSION_PATTERN) if self.value_pattern else (statement_pattern,):
            for match in reversed(list(pattern.finditer(reply))):
                answer = self._take_answer(self._remove_lead_in(reply[match.end() :]))
                if self._has_value(answer) if self.value_pattern else self._is_statement(answer):
                    return answer
        return reply

    def _take_answer(self, body: str) -> str:
        """Return the first sentence of `body`, or its first lines if they list several values."""
        lines = list(takewhile(self._is_listed_value, body.splitlines()))
        return "\n".join(lines) if len(lines) > 1 else self._split_sentence(body)[0].strip(_DECORATION)

    def _is_listed_value(self, line: str) -> bool:
        return self._starts_with_value(_LIST_MARKER_PATTERN.sub("", line, count=1))

    def _split_sentence(self, text: str) -> tuple[str, bool]:
        """Return `text` up to its first stop string, and whether it has one. A decimal point is not a stop."""
        stop_patterns = (r"\.(?!\d)" if stop == "." else re.escape(stop) for stop in self.stop or ("\n", "."))
        sentence, *remainder = re.split("|".join(stop_patterns), text, maxsplit=1)
        return sentence, bool(remainder)

    def _get_lead_in_pattern(self, text: str) -> str:
        """Return a regex for an answer label or the cue, in any case and with any Markdown between its words.

        A cue that cannot be in `text` is left out, since compiling a regex for each question takes milliseconds.
        """
        cue_words, folded_text = re.findall(r"[^\W_]+", self.cue), text.casefold()
        if not (cue_words and all(word.casefold() in folded_text for word in cue_words)):
            return _LABEL
        cue_pattern = r"[\W_]{0,8}".join(cue_words)
        return rf"{_LABEL}|{cue_pattern}(?![^\W_])"

    def _remove_lead_in(self, text: str) -> str:
        pattern = rf"{_SEPARATOR}(?:[#\"' *_]*(?:{self._get_lead_in_pattern(text)}){_SEPARATOR})*"
        return re.sub(pattern, "", text, count=1, flags=re.IGNORECASE)

    def _has_value(self, text: str) -> bool:
        return bool(self.value_pattern and re.search(self.value_pattern, text, re.IGNORECASE))

    def _starts_with_value(self, text: str) -> bool:
        text = text.lstrip(f"{_DECORATION}\"'")
        return bool(self.value_pattern and re.match(self.value_pattern, text, re.IGNORECASE))

    @staticmethod
    def _is_statement(sentence: str) -> bool:
        return len(sentence) > 1 and not sentence.rstrip(_DECORATION).endswith(":")


def _has_word(text: str) -> bool:
    return bool(re.search(r"[^\W_]", text))


def _clean_reply(raw_reply: str) -> str:
    reply = strip_reasoning(raw_reply) or ""
    if "</answer>" in reply:
        reply = reply.rpartition("</answer>")[0].rpartition("<answer>")[2]
    return _NEXT_QUESTION_PATTERN.sub("", remove_wrappers(reply))
