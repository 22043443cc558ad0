"""Puts an answer beside its gold, as one stored row."""

import json
import math
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from memspan.episodes import Ask, Checkpoint, Episode
from memspan.events import Answer, EvidenceLoss, Footprint
from memspan.inference.costs import Cost
from memspan.judges.long_form import LongFormGold
from memspan.store import Row
from memspan.store.writing import UnjudgedAnswer
from memspan.sweep.evidence import check_evidence
from memspan.text.answers import AnswerFormat
from memspan.text.transcript import join_lines

_RECALLED_CHARACTERS = 4000  # enough to see what went wrong; --keep-prompts keeps it all
_ANSWER_FORMAT_KEY = "answer_format"  # in `scoring`; without it `response` is scored as it is
_extract_cached_answer = lru_cache(1024)(AnswerFormat.extract_answer)  # a new row is judged right after it is made


class Costs(NamedTuple):
    read_seconds: float
    read: Cost
    write_seconds: float
    write: Cost
    has_prices: bool

    def get_usd(self, cost: Cost) -> float | None:
        return cost.usd if self.has_prices and not math.isnan(cost.usd) else None


def make_row(
    episode: Episode,
    checkpoint: Checkpoint,
    ask: Ask,
    answer: Answer,
    footprint: Footprint | None,
    loglik: float | None,
    costs: Costs,
    miss_cause: EvidenceLoss,
) -> Row:
    evidence = check_evidence(ask, answer, miss_cause)
    stored_footprint = footprint if answer.status == "ok" else None
    gold = ask.gold.select_cited_passages(answer.text) if isinstance(ask.gold, LongFormGold) else ask.gold
    scoring, response = json.loads(gold.to_json()), answer.text
    if answer.status == "ok" and answer.model_text is not None and not isinstance(gold, LongFormGold):
        scoring[_ANSWER_FORMAT_KEY] = {"cue": ask.question.cue, "stop": ask.question.stop}
        response = _extract_answer(scoring, answer.raw_reply, answer.finish_reason) or response
    return Row(
        stream=episode.stream,
        episode=episode.id,
        length=checkpoint.length,
        question_id=ask.id,
        question_type=ask.gold.question_type,
        question=ask.question.text,
        gold=ask.gold.text,
        scoring=json.dumps(scoring),
        unanswerable=ask.gold.unanswerable,
        chance=ask.chance,
        response=response,
        status=answer.status,
        error=answer.error,
        history_tokens=checkpoint.history_tokens,
        evidence_age=ask.evidence_age,
        facts=ask.facts,
        evidence_seen=evidence.is_seen,
        evidence_loss=evidence.loss,
        mention_age=ask.mention_age,
        loop_collapsed=ask.is_loop_collapsed,
        dropped=answer.dropped,
        gold_loglik=loglik,
        prompt_tokens=answer.prompt_tokens,
        output_tokens=answer.output_tokens,
        cached_tokens=answer.cached_tokens,
        reasoning_tokens=answer.reasoning_tokens,
        memory_bytes=stored_footprint.text + stored_footprint.index + stored_footprint.state
        if stored_footprint
        else None,
        text_bytes=stored_footprint.text if stored_footprint else None,
        index_bytes=stored_footprint.index if stored_footprint else None,
        state_bytes=stored_footprint.state if stored_footprint else None,
        seconds=max(costs.read_seconds, 0.0),
        read_tokens=round(costs.read.tokens),
        write_seconds=max(costs.write_seconds, 0.0),
        write_tokens=round(costs.write.tokens),
        working_bytes=answer.working_bytes if answer.status == "ok" else None,
        cost_usd=costs.get_usd(costs.read),
        write_cost_usd=costs.get_usd(costs.write),
        recalled=_format_recalled_text(answer),
        notes=answer.notes,
        prompt=answer.prompt,
        raw_reply=answer.raw_reply,
        finish_reason=answer.finish_reason,
        device=answer.device,
        dtype=answer.dtype,
        kernel=answer.kernel,
        sampling=None if answer.sampling is None else json.dumps(answer.sampling, sort_keys=True),
    )


def extract_stored_answer(row: Row | UnjudgedAnswer) -> str | None:
    """Extract the answer again from the raw reply. Return None if the reply has no answer."""
    scoring = json.loads(row.scoring)
    return _extract_answer(scoring, row.raw_reply, row.finish_reason) if _ANSWER_FORMAT_KEY in scoring else row.response


def _extract_answer(scoring: dict[str, Any], raw_reply: str | None, finish_reason: str | None) -> str | None:
    stored_format = scoring[_ANSWER_FORMAT_KEY]
    answer_format = AnswerFormat(stored_format["cue"], tuple(stored_format["stop"]), scoring["pattern"])
    return _extract_cached_answer(answer_format, raw_reply or "", finish_reason == "length")


def _format_recalled_text(answer: Answer) -> str | None:
    if isinstance(answer.recalled, str):
        return None
    characters_per_excerpt = max(_RECALLED_CHARACTERS // max(len(answer.recalled), 1), 80)
    excerpts = sorted(answer.recalled[: _RECALLED_CHARACTERS // 80], key=attrgetter("position"))
    # A summary exists nowhere else, so it is kept whole.
    return join_lines(
        [
            _shorten_text(excerpt.text, characters_per_excerpt) if excerpt.verbatim else excerpt.text
            for excerpt in excerpts
        ]
    )


def _shorten_text(text: str, max_characters: int) -> str:
    if len(text) <= max_characters:
        return text
    omitted_count, half_length = len(text) - max_characters, max_characters // 2
    return f"{text[:half_length]} [{omitted_count:,} more characters] {text[-half_length:]}"
