"""Puts one batch of a checkpoint's questions to a memory."""

from collections.abc import Sequence
from typing import NamedTuple

from memspan.episodes import Ask
from memspan.errors import CallFailed
from memspan.events import Answer, Footprint, Question, Session
from memspan.inference.costs import Cost, CostTotal
from memspan.memory_strategies.base import Memory
from memspan.memory_strategies.reader import Reader
from memspan.memory_strategies.text_memory import TextMemory
from memspan.sweep.continuations import reserve_continuation_tokens, score_continuations
from memspan.sweep.reply_limits import get_first_question, read_complete_answers


class AnswerResult(NamedTuple):
    answer: Answer
    footprint: Footprint | None = None
    gold_loglik: float | None = None


class AskBatch:
    """Its costs remain valid after an exception."""

    def __init__(self, asks: Sequence[Ask], memory: Memory, reader: Reader) -> None:
        self._asks, self._memory, self._reader = asks, memory, reader
        self._evidence_memories: list[TextMemory] = []  # one for each ask, if the strategy is `evidence_only`
        self.total = CostTotal()  # for its time
        self.read_costs = [Cost()] * len(asks)

    def answer_asks(self, history_tokens: int, write_total: CostTotal, loglik: bool) -> list[AnswerResult]:
        """A lazy memory does its writing when it is first measured, and that is added to `write_total`."""
        asks, cost_counter, backbone = self._asks, self._reader.journal.cost_counter, self._reader.backbone
        first_questions = [
            reserve_continuation_tokens(ask, backbone)
            if self._reader.is_plain_text
            else get_first_question(ask.question, backbone, history_tokens)
            for ask in asks
        ]
        if self._memory.evidence_only:
            self._evidence_memories = [self._create_evidence_memory(ask.evidence) for ask in asks]
        with write_total.measure_cost(cost_counter):
            footprint = self._memory.footprint()
        if not isinstance(footprint, Footprint):
            raise CallFailed(f"{self._memory.label}: footprint() must return a Footprint")
        if self._reader.is_plain_text:
            with self.total.measure_cost(cost_counter):
                return self._score_continuations(first_questions, footprint)
        with self.total.measure_cost(cost_counter):
            answers = read_complete_answers(self._read_questions, asks, first_questions, backbone)
        footprints = self._list_footprints(footprint)
        # Gold reaches the reader only here, after all strategy code has run.
        gold_replies = [(question, ask.gold.text) for question, ask in zip(first_questions, asks, strict=True)]
        logliks = self._reader.score_replies(gold_replies) if loglik else [None] * len(asks)
        self._reader.discard_prompts()
        return list(map(AnswerResult, answers, footprints, logliks))

    def _list_footprints(self, footprint: Footprint) -> list[Footprint]:
        return [memory.footprint() for memory in self._evidence_memories] or [footprint] * len(self._asks)

    def _score_continuations(self, questions: Sequence[Question], footprint: Footprint) -> list[AnswerResult]:
        answers = self._read_questions(dict(enumerate(questions)))
        results = score_continuations(self._asks, questions, answers, self._reader)
        self._reader.discard_prompts()
        for index, cost in enumerate(self._reader.journal.cost_counter.pop_question_costs(questions)):
            self.read_costs[index] += cost
        return [
            AnswerResult(answer, answer_footprint, loglik)
            for (answer, loglik), answer_footprint in zip(results, self._list_footprints(footprint), strict=True)
        ]

    def _read_questions(self, questions: dict[int, Question]) -> list[Answer]:
        """`questions` are keyed by the index of their ask."""
        question_list, cost_counter = list(questions.values()), self._reader.journal.cost_counter
        answers = self._read_evidence(questions) if self._evidence_memories else self._memory.read(question_list)
        for index, cost in zip(questions, cost_counter.pop_question_costs(question_list), strict=True):
            self.read_costs[index] += cost
        return [enforce_budget(answer, self._reader) for answer in answers]

    def _read_evidence(self, questions: dict[int, Question]) -> list[Answer]:
        """Where the evidence sessions overflow, answer from the evidence turns alone."""
        memories = self._evidence_memories

        def answer_questions(indices: list[int]) -> dict[int, Answer]:
            recalls = [memories[index].recall_batch([questions[index]])[0] for index in indices]
            answers = memories[0].answer_from_recalls([questions[index] for index in indices], recalls)
            return dict(zip(indices, answers, strict=True))

        answers = answer_questions(list(questions))
        overflow_indices = [index for index, answer in answers.items() if answer.status == "overflow"]
        for index in overflow_indices:
            memories[index] = self._create_evidence_memory(self._asks[index].select_evidence_turns())
        return list((answers | answer_questions(overflow_indices)).values())

    def _create_evidence_memory(self, sessions: Sequence[Session]) -> TextMemory:
        memory = self._memory.create_instance(self._reader)
        assert isinstance(memory, TextMemory)
        for session in sessions:
            memory.write(session)
        return memory


def enforce_budget(answer: Answer, reader: Reader) -> Answer:
    """A plug-in's own answer has not passed the reader's check."""
    if answer.status != "ok" or not reader.memory_budget:
        return answer
    if answer.working_bytes is None:
        raise CallFailed("under a memory budget, a strategy's own Answer needs working_bytes")
    return Answer(status="overflow") if reader.exceeds_budget(answer.working_bytes) else answer
