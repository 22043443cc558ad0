"""The token count from the start of a question's evidence to the question."""

from dataclasses import replace

from memspan.events import Session, Turn
from memspan.text.reference_tokenizer import ReferenceTokenizer
from memspan.text.transcript import render


def compute_evidence_age(
    tokenizer: ReferenceTokenizer, session: Session, turn_index: int, *, character_offset: int = 0, tokens_after: int
) -> int:
    """Return the age of evidence that starts at `character_offset` in the text of `session.turns[turn_index]`.

    `tokens_after` is the token count of the sessions between `session` and the question.
    """
    turn = session.turns[turn_index]
    prefix = replace(session, turns=(*session.turns[:turn_index], Turn(turn.role, turn.text[:character_offset])))
    start = len(render(prefix)) - 1  # excludes the newline that ends the rendered prefix
    return tokenizer.count_tokens_from(render(session), start) + tokens_after
