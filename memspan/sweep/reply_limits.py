"""Chooses each reply's token limit, by a rule that is the same for every strategy.

A short-answer question is first asked with its own small limit and its stop strings, which keeps a sweep fast and a
small window usable. It is asked again, with a larger limit, only if these ended the reply before its answer.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from memspan.backbones.base import Backbone
from memspan.episodes import Ask
from memspan.events import DEFAULT_REPLY_TOKENS, Answer, Question
from memspan.text.answers import AnswerFormat

EMPTY_REPLY_ERROR = "the model's reply is empty"
_MODEL_TOKENS_PER_REFERENCE_TOKEN = 1.5  # an upper bound
_CODE_LINE_TOKENS = 24  # a colon, a code fence and the first line of the block

# Answers the questions, which are keyed by the index of their ask.
type ReadFunction = Callable[[dict[int, Question]], Sequence[Answer]]


def get_first_question(question: Question, backbone: Backbone, history_tokens: int) -> Question:
    window = backbone.max_window
    if question.has_short_answer:
        # A server bills the whole prompt again for a second request, and bills only the tokens that a reply uses.
        required_tokens = history_tokens * _MODEL_TOKENS_PER_REFERENCE_TOKEN + 2 * DEFAULT_REPLY_TOKENS
        if backbone.is_remote and (window is None or required_tokens <= window):
            return _remove_stop_strings(_extend_limit(question, DEFAULT_REPLY_TOKENS))
    elif question.max_tokens == DEFAULT_REPLY_TOKENS:
        return replace(question, max_tokens=_get_default_limit(backbone))
    return question


def read_complete_answers(
    read: ReadFunction, asks: Sequence[Ask], first_questions: Sequence[Question], backbone: Backbone
) -> list[Answer]:
    """Return an answer for each ask. A larger limit that overflows the window is halved until it fits."""
    questions = dict(enumerate(first_questions))
    answers: dict[int, Answer] = {}
    answered_limits: dict[int, int] = {}
    while questions:
        next_questions = {}
        for (index, question), answer in zip(questions.items(), read(questions), strict=True):
            if answer.status != "overflow" or index not in answers:
                answers[index] = _fill_reply_fields(answer, question, backbone)
                answered_limits[index] = question.max_tokens
                next_questions[index] = _get_next_question(asks[index], question, answers[index], backbone)
            elif question.max_tokens // 2 > answered_limits[index]:
                next_questions[index] = replace(question, max_tokens=question.max_tokens // 2)
            else:  # the window has no free tokens to complete the earlier reply
                answers[index] = replace(answers[index], finish_reason="length")
        questions = {index: question for index, question in next_questions.items() if question != questions[index]}
    return [_reject_empty_reply(answers[index], backbone) for index in range(len(asks))]


def _fill_reply_fields(answer: Answer, question: Question, backbone: Backbone) -> Answer:
    """A plug-in backbone may return only `text`. A strategy's own answer has no reply to extract it from."""
    if answer.status != "ok" or not backbone.can_read:
        return answer
    is_model_reply = answer.text == answer.model_text
    finish_reason = answer.finish_reason
    if is_model_reply and finish_reason is None:
        has_final_punctuation = answer.text.rstrip().endswith((".", "!", "?"))
        is_cut = (
            not has_final_punctuation and (answer.output_tokens or backbone.count(answer.text)) >= question.max_tokens
        )
        finish_reason = "length" if is_cut else "stop"
    return replace(
        answer,
        raw_reply=answer.text if answer.raw_reply is None else answer.raw_reply,
        finish_reason=finish_reason,
        # A model that can only answer has no preamble: whatever it generates, even nothing, is its answer.
        model_text=answer.text if is_model_reply and backbone.can_write else None,
    )


def _get_next_question(ask: Ask, question: Question, answer: Answer, backbone: Backbone) -> Question:
    """Return `question` itself if its reply is final."""
    is_cut, is_empty = answer.finish_reason == "length", answer.raw_reply is not None and not answer.text.strip()
    if answer.model_text is None or not backbone.can_write or not (answer.status == "ok" or is_cut or is_empty):
        return question
    if not question.has_short_answer:
        return question
    extended_question = _extend_limit(question, _get_default_limit(backbone))
    answer_format, raw_reply = (
        AnswerFormat(ask.question.cue, ask.question.stop, ask.gold.pattern),
        answer.raw_reply or "",
    )
    if answer_format.starts_with_answer(raw_reply):
        return extended_question if is_cut and not answer_format.has_complete_answer(raw_reply) else question
    if answer_format.find_code_answer(raw_reply):
        return question
    if question.stop and raw_reply.strip() == ":":
        max_tokens = min(question.max_tokens + _CODE_LINE_TOKENS, extended_question.max_tokens)
        return _remove_stop_strings(_extend_limit(question, max_tokens))
    is_stop_ignored = backbone.is_remote and any(stop in raw_reply for stop in question.stop)
    return _remove_stop_strings(extended_question) if is_cut or (question.stop and not is_stop_ignored) else question


def _get_default_limit(backbone: Backbone) -> int:
    """A quarter of a small window, which leaves the rest for the history."""
    return (
        min(DEFAULT_REPLY_TOKENS, math.ceil(backbone.max_window / 4)) if backbone.max_window else DEFAULT_REPLY_TOKENS
    )


def _extend_limit(question: Question, max_tokens: int) -> Question:
    return replace(question, max_tokens=max(question.max_tokens, max_tokens))


def _remove_stop_strings(question: Question) -> Question:
    return replace(question, stop=(), had_stop=question.had_stop or bool(question.stop))


def _reject_empty_reply(answer: Answer, backbone: Backbone) -> Answer:
    if answer.status == "ok" and backbone.can_write and not answer.text.strip():
        return replace(answer, status="error", error=EMPTY_REPLY_ERROR)
    return answer
