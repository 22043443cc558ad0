"""One document's sessions, and the continuation that is scored at each checkpoint."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from memspan.benchmark.datasets.dataset import DatasetHistory
from memspan.episodes import Ask, Checkpoint, Episode
from memspan.events import Question, Session
from memspan.judges.loss import ContinuationGold
from memspan.text.reference_tokenizer import ReferenceTokenizer
from memspan.text.transcript import render

if TYPE_CHECKING:
    from memspan.benchmark.text.task import PlainText

_WORD = re.compile(r" ?(\w+)")  # most tokenizers attach a space to the word after it
_WORD_END = re.compile(r"(?<=\w)\s")
_MIN_KEY_CHARACTERS = 4  # shorter words are mostly function words
_MAX_BOUNDARY_SHIFT = 32  # characters


class Continuation(NamedTuple):
    lead: str
    text: str


def read_continuation(
    history: DatasetHistory, position: int, tokenizer: ReferenceTokenizer, lead_tokens: int, span_tokens: int
) -> Continuation | None:
    """Return the text after the first `position` sessions, or None if too little is left."""
    text, token_count = "", 0
    # The margin leaves a word end after the span, and covers tokens that merge across sessions.
    while position < len(history) and token_count <= lead_tokens + span_tokens + _MAX_BOUNDARY_SHIFT:
        passage = render(history.get_session(position))
        text, token_count, position = text + passage, token_count + tokenizer.count(passage), position + 1
    offsets = tokenizer.get_token_offsets(text)
    if len(offsets) <= lead_tokens + span_tokens:
        return None
    start, end = (_find_word_end(text, offsets[index]) for index in (lead_tokens, lead_tokens + span_tokens))
    return Continuation(text[:start], text[start:end]) if 0 < start < end else None


def _find_word_end(text: str, offset: int) -> int:
    """Nearly every tokenizer has a token boundary at the end of a word."""
    match = _WORD_END.search(text, offset, offset + _MAX_BOUNDARY_SHIFT)
    return match.start() if match else offset


def find_key_words(continuation: Continuation, mention_ages: Mapping[str, int], min_age: int) -> list[re.Match[str]]:
    """Return the first use in `continuation.text` of each word that only the distant history contains."""
    seen_words, matches = set(_WORD.findall(continuation.lead)), []
    for match in _WORD.finditer(continuation.text):
        word = match[1]
        if word not in seen_words and mention_ages.get(word, -1) >= min_age and len(word) >= _MIN_KEY_CHARACTERS:
            matches.append(match)
        seen_words.add(word)
    return matches


@dataclass(frozen=True)
class TextEpisode(Episode):
    task: "PlainText"
    tokenizer: ReferenceTokenizer
    checkpoint_positions: tuple[tuple[int, int], ...]  # each length, with the number of sessions within it

    def events(self) -> Iterator[Session | Checkpoint]:
        history, cumulative_tokens, last_mentions = self.task.dataset.histories[self.id], [0], dict[str, int]()
        for length, position in self.checkpoint_positions:
            for session_index in range(len(cumulative_tokens) - 1, position):
                yield (session := history.get_session(session_index))
                cumulative_tokens.append(cumulative_tokens[-1] + self.tokenizer.count(text := render(session)))
                last_mentions |= dict.fromkeys(_WORD.findall(text), session_index)
            yield Checkpoint(
                length, cumulative_tokens[-1], (self._build_ask(history, cumulative_tokens, last_mentions),)
            )

    def _build_ask(
        self, history: DatasetHistory, cumulative_tokens: list[int], last_mentions: Mapping[str, int]
    ) -> Ask:
        task = self.task
        continuation = read_continuation(history, len(cumulative_tokens) - 1, self.tokenizer, task.lead, task.span)
        assert continuation is not None
        mention_ages = {
            word: cumulative_tokens[-1] - cumulative_tokens[last_mentions[word] + 1]
            for word in _WORD.findall(continuation.text)
            if word in last_mentions
        }
        key_words = find_key_words(continuation, mention_ages, task.key_age)
        gold = ContinuationGold(continuation.text, "text", "loss", key_spans=tuple(match.span() for match in key_words))
        evidence_indices = sorted({last_mentions[match[1]] for match in key_words})
        return Ask("continuation", Question(continuation.lead), gold, tuple(map(history.get_session, evidence_indices)))
