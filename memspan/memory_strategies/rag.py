from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from memspan.backbones.base import Backbone, Completion, Prompt
from memspan.errors import InputError
from memspan.events import EvidenceLoss, Excerpt, Footprint, Question, Session
from memspan.memory_strategies import templates
from memspan.memory_strategies.base import count_text_bytes
from memspan.memory_strategies.chain_of_note import Reading
from memspan.memory_strategies.excerpts import MIN_TRUNCATED_EXCERPT_TOKENS, fit_excerpts
from memspan.memory_strategies.retrieval.document_store import Item
from memspan.memory_strategies.retrieval.multi_hop import MultiHopSearch, run_follow_up_queries
from memspan.memory_strategies.retrieval.oracle import OracleRetriever
from memspan.memory_strategies.retrieval.search import Search
from memspan.memory_strategies.text_memory import (
    NOTE_OPTIONS,
    NOTE_TOKENS_HELP,
    READING_HELP,
    BatchedTextMemory,
    Recall,
    declare_opt_in_option,
)
from memspan.specs import Size, option
from memspan.text.transcript import render, render_json

_DEFAULT_ITEM_COUNT = 5


class Rag(Search, BatchedTextMemory):
    """An index over the history; the top k items are read, oldest first."""

    k: Annotated[int, Field(ge=1)] | None = option(None, "items to read; by default 5, or all that fit a budget")
    budget: Size | None = option(None, "the limit on the recalled text, in reference tokens")
    reading: Reading = option("con", READING_HELP)
    note_tokens: Size = option(256, NOTE_TOKENS_HELP)
    format: Literal["dialogue", "json"] = option("dialogue", "the format of items in the prompt")
    user_only: bool = option(False, "omit the assistant's turns from the prompt")
    max_hops: Annotated[int, Field(ge=0, le=64)] = declare_opt_in_option(
        0, "follow-up queries that a model may make after the first retrieval"
    )

    no_notes_message: ClassVar[str] = "it cannot take notes; use reading=direct, or name a model that can with writer="

    @property
    def unbudgeted_defaults(self) -> Mapping[str, int]:
        return {} if self.budget else {"k": _DEFAULT_ITEM_COUNT}

    @property
    def _calls_model_to_recall(self) -> bool:
        return bool(self.expand or self.time_aware or self.max_hops)

    @property
    def miss_cause(self) -> EvidenceLoss:
        return EvidenceLoss.NOT_RETRIEVED

    def prepare(self) -> None:
        if isinstance(self.retriever, OracleRetriever):
            raise InputError("a strategy never sees gold, so rag cannot use retriever=oracle; use --strategy oracle")
        if self.budget and self.budget < MIN_TRUNCATED_EXCERPT_TOKENS:
            raise InputError(f"{self.label}: budget= must be at least {MIN_TRUNCATED_EXCERPT_TOKENS} tokens")
        if self.expand is None and (self.join != "merge" or "join" in dict(self.spec.options)):
            raise InputError(f"{self.label}: join= has no effect without expand=")
        if self.writer and self.reading == "direct" and not self._calls_model_to_recall:
            raise InputError(
                f"{self.label}: writer= has no effect with reading=direct, unless expand=, time_aware= or "
                "max_hops= is set"
            )

    def render_templates(self) -> dict[str, str]:
        follow_up_templates = templates.render_follow_up_templates() if self.max_hops else {}
        return super().render_templates() | templates.render_rag_templates() | follow_up_templates

    def _has_note_option(self, name: str) -> bool:
        return name in NOTE_OPTIONS  # declared again, with another default, and always part of the key

    def get_note_writer(self) -> Backbone | None:
        return self.writer

    def get_explicit_note_options(self) -> dict[str, str]:
        writer_option = {"writer": self.writer.label} if self.writer and not self._calls_model_to_recall else {}
        return super().get_explicit_note_options() | writer_option

    def unsuited(self, backbone: Backbone) -> str | None:
        if self._calls_model_to_recall and not (self.writer or backbone).can_write:
            return "it cannot write; name a model that can with writer="
        return None

    def start(self) -> None:
        self._document_store = self.create_document_store(self._generate_completions, self.reader.journal.cost_counter)
        self._text_bytes = 0

    def write(self, session: Session) -> None:
        self._document_store.add_session(session)
        self._text_bytes += count_text_bytes(render(session))

    def compute_recalls(self, questions: Sequence[Question]) -> list[Recall]:
        def generate_for_questions(prompts: Sequence[Prompt]) -> list[Completion]:
            with self.reader.journal.cost_counter.attribute_charges(questions):
                return self._generate_completions(prompts)

        rankings = self.rank_for_questions(self._document_store, questions, generate_for_questions)
        searches = [
            MultiHopSearch(question, ranking, self._select_excerpts)
            for question, ranking in zip(questions, rankings, strict=True)
        ]
        run_follow_up_queries(searches, self.max_hops, self.reader, self.writer, self._document_store)
        return [search.get_recall() for search in searches]

    def footprint(self) -> Footprint:
        return Footprint(text=self._text_bytes, index=self._document_store.get_index_size())

    def _generate_completions(self, prompts: Sequence[Prompt]) -> list[Completion]:
        return self.reader.journal.generate(self.writer or self.reader.backbone, prompts)

    def _select_excerpts(self, items: Iterable[Item], query_count: int) -> Recall:
        """Return `k` excerpts for each query or, without `k`, enough to fill the budget.

        The reader drops those that do not fit.
        """
        reader, ranking = self.reader, self._iter_excerpts(items)
        excerpts = list(islice(ranking, (self.k or _DEFAULT_ITEM_COUNT) * query_count))
        token_budget, count_tokens = (
            (self.budget, reader.yardstick.count)
            if self.budget
            else (reader.max_recalled_tokens, reader.backbone.count)
        )
        if token_budget and not self.k:
            token_count = sum(count_tokens(excerpt.text) for excerpt in excerpts)
            for excerpt in ranking:
                if (token_count := token_count + count_tokens(excerpt.text)) > token_budget:
                    break
                excerpts.append(excerpt)
        return Recall(
            fit_excerpts(excerpts, self.budget, count_tokens) if self.budget else excerpts, candidates=excerpts
        )

    def _iter_excerpts(self, ranking: Iterable[Item]) -> Iterator[Excerpt]:
        included_turns: set[tuple[str, int]] = set()
        for item in ranking:
            # A turn item includes its reply, which is also an item, so skip duplicate turns.
            turn_indices = [
                turn_index for turn_index in item.recalled_turns if (item.session.id, turn_index) not in included_turns
            ]
            included_turns.update((item.session.id, turn_index) for turn_index in turn_indices)
            turns = [item.session.turns[turn_index] for turn_index in turn_indices]
            if turns := [turn for turn in turns if not (self.user_only and turn.role == "assistant")]:
                text = (render if self.format == "dialogue" else render_json)(replace(item.session, turns=tuple(turns)))
                yield Excerpt(text, item.position, heading=render(replace(item.session, turns=())))
