"""Checks whether a question's evidence reached the reader, and if not, where it was lost."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import NamedTuple

from memspan.episodes import Ask
from memspan.events import Answer, EvidenceLoss
from memspan.text.transcript import contains_quote


class EvidenceCheck(NamedTuple):
    is_seen: bool | None = None  # None if that cannot be known
    loss: EvidenceLoss | None = None


def check_evidence(ask: Ask, answer: Answer, miss_cause: EvidenceLoss) -> EvidenceCheck:
    """`miss_cause` is the strategy's reason for not recalling a text."""
    if not ask.quotes or answer.status == "error":
        return EvidenceCheck()
    if answer.status == "overflow":
        return EvidenceCheck(False)
    if isinstance(answer.recalled, str):
        if answer.recalled == "everything" or _contains_evidence(answer.intact_texts or (), ask):
            return EvidenceCheck(True)
        # The entries that remain of the evidence can still suffice, so it is not known to be unseen.
        return EvidenceCheck(None, None if answer.intact_texts is None else miss_cause)
    texts, candidate_texts = (
        [excerpt.text for excerpt in excerpts] for excerpts in (answer.recalled, answer.candidates)
    )
    if _contains_evidence(texts, ask):
        return EvidenceCheck(True)
    is_verbatim = all(excerpt.verbatim for excerpt in answer.recalled)
    if not (is_verbatim or _lacks_literal_gold(texts, ask)):
        return EvidenceCheck()
    is_dropped = _contains_evidence(candidate_texts, ask)
    return EvidenceCheck(False if is_verbatim else None, EvidenceLoss.DROPPED if is_dropped else miss_cause)


def _contains_evidence(texts: Sequence[str], ask: Ask) -> bool:
    quotes = zip(ask.quotes, chain(ask.restatements, repeat(())), strict=False)
    return all(
        any(contains_quote(text, wording) for wording in (quote, *restatements) for text in texts)
        for quote, restatements in quotes
    )


def _lacks_literal_gold(texts: Sequence[str], ask: Ask) -> bool:
    """A gold answer that the evidence states word for word, such as a code, cannot survive in a text without it."""
    gold_text = ask.gold.text.casefold()
    is_literal = any(gold_text in quote.casefold() for quote in ask.quotes)
    return is_literal and not any(gold_text in text.casefold() for text in texts)
