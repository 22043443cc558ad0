"""The field type for a record's accepted answers."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from memspan.benchmark.fields import Text


def _flatten_answers(value: Any) -> list[Any]:
    """Return a flat list from a single answer, a list of answers, or a list of aliases for each answer."""
    return [answer for item in value for answer in _flatten_answers(item)] if isinstance(value, list) else [value]


def _drop_blank_answers(answers: list[str]) -> list[str]:
    # A blank answer would match every response.
    if nonblank_answers := [answer for answer in answers if answer.strip()]:
        return nonblank_answers
    raise ValueError("expected at least one non-blank answer")


Answers = Annotated[list[Text], BeforeValidator(_flatten_answers), AfterValidator(_drop_blank_answers)]
