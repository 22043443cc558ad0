"""Follow-up queries: a model reads what has been retrieved, and names what is still missing."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import tee

from memspan.backbones.base import Backbone, Completion, Prompt
from memspan.events import Answer, Question
from memspan.memory_strategies import templates
from memspan.memory_strategies.reader import Reader, build_prompt
from memspan.memory_strategies.retrieval.document_store import DocumentStore, Item
from memspan.memory_strategies.text_memory import Recall

# Takes the merged ranking and the number of queries behind it.
type ExcerptSelector = Callable[[Iterable[Item], int], Recall]

_QUERY_PATTERN = re.compile(r"\bsearch(?: query)?\W*?:[\s*]*(.+)", re.IGNORECASE)
_LAST_HOP_PATTERN = re.compile(rf"^\W*{templates.LAST_HOP_REPLY}(?! \w)\b", re.IGNORECASE | re.MULTILINE)


class MultiHopSearch:
    """The queries of one question so far, and their results."""

    def __init__(self, question: Question, ranking: Iterator[Item], select_excerpts: ExcerptSelector) -> None:
        self.question, self._select_excerpts = question, select_excerpts
        self.queries: list[str] = []
        self._rankings: list[Iterator[Item]] = []
        self._failure: Answer | None = None
        self._working_bytes: int | None = None
        self.add_ranking(ranking)

    def add_ranking(self, ranking: Iterator[Item]) -> None:
        copies = [tee(items) for items in (*self._rankings, ranking)]
        self._rankings = [unread_items for unread_items, _ in copies]
        self._recall = self._select_excerpts(_interleave_rankings(items for _, items in copies), len(copies))

    def build_request(self, reader: Reader, writer_reader: Reader) -> Prompt | None:
        """Return the prompt for the next query, or None if it cannot fit the memory budget."""
        suffix = templates.build_follow_up_suffix(self.question, self.queries)
        excerpts = reader.fit_excerpts(writer_reader.fit_excerpts(self._recall.excerpts, suffix), suffix)
        working_bytes = reader.predict_working_bytes(excerpts)
        if reader.exceeds_budget(working_bytes):
            self._failure = Answer(status="overflow")
            return None
        self._working_bytes = working_bytes and max(working_bytes, self._working_bytes or 0)
        return build_prompt(excerpts, suffix)

    def accept_reply(self, completion: Completion) -> bool:
        """Return whether the reply added a query."""
        if completion.status != "ok":
            self._failure = Answer(status=completion.status, error=completion.error)
        elif not completion.text.strip():
            self._failure = Answer(status="error", error="the follow-up query is empty")
        elif (query := parse_query(completion.text)) and query not in self.queries:
            self.queries.append(query)
            return True
        return False

    def get_recall(self) -> Recall:
        notes = "".join(f"Search: {query}\n" for query in self.queries)
        return replace(self._recall, failure=self._failure, notes=notes, working_bytes=self._working_bytes)


def run_follow_up_queries(
    searches: Sequence[MultiHopSearch],
    max_hops: int,
    reader: Reader,
    writer: Backbone | None,
    document_store: DocumentStore,
) -> None:
    """Advance all `searches` together, so that each hop is one batch of model calls."""
    writer_reader = Reader(writer, reader.journal, reader.yardstick) if writer else reader
    for _ in range(max_hops):
        prompts = {search: prompt for search in searches if (prompt := search.build_request(reader, writer_reader))}
        with reader.journal.cost_counter.attribute_charges([search.question for search in prompts]):
            completions = reader.journal.generate(writer_reader.backbone, list(prompts.values()))
        searches = [search for search, reply in zip(prompts, completions, strict=True) if search.accept_reply(reply)]
        if not searches:
            return
        if reader.journal.dispatcher.is_dry_run:  # the real queries are unknown, so assume the most expensive results
            longest_items = sorted(document_store.items, key=_count_characters, reverse=True)
            rankings = [iter(longest_items) for _ in searches]
        else:
            rankings = document_store.rank_items([search.queries[-1] for search in searches])
        for search, ranking in zip(searches, rankings, strict=True):
            search.add_ranking(ranking)


def parse_query(reply: str) -> str | None:
    """Return None if `reply` ends the search. A reply without the requested label is the query as a whole."""
    query = match[1] if (match := _QUERY_PATTERN.search(reply)) else reply
    return None if _LAST_HOP_PATTERN.search(query) else " ".join(query.split()).strip("\"'`* ") or None


def _interleave_rankings(rankings: Iterable[Iterator[Item]]) -> Iterator[Item]:
    """Take from each ranking in turn its best new item, so that every query's best items are the last to be dropped."""
    pending_rankings, seen_positions = deque(rankings), set[int]()
    while pending_rankings:
        ranking = pending_rankings.popleft()
        if item := next((item for item in ranking if item.position not in seen_positions), None):
            seen_positions.add(item.position)
            pending_rankings.append(ranking)
            yield item


def _count_characters(item: Item) -> int:
    turns = (item.session.turns[index] for index in item.recalled_turns)
    return sum(len(turn.role) + len(turn.text) for turn in turns)
