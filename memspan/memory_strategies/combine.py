from collections.abc import Sequence
from dataclasses import astuple

from memspan.backbones.base import Backbone
from memspan.errors import InputError
from memspan.events import EvidenceLoss, Footprint, Question, Session
from memspan.memory_strategies import templates
from memspan.memory_strategies.base import Memory
from memspan.memory_strategies.merging import merge_within_budget
from memspan.memory_strategies.reader import HalfReader, Reader
from memspan.memory_strategies.text_memory import BatchedTextMemory, Recall, TextMemory
from memspan.specs import REQUIRED, option

_MISS_CAUSE_PRECEDENCE = (
    EvidenceLoss.NOT_RETRIEVED,
    EvidenceLoss.LOST_FROM_SUMMARY,
    EvidenceLoss.NOT_RECALLED,
    EvidenceLoss.EVICTED,
    EvidenceLoss.DROPPED,
    EvidenceLoss.NEVER_STORED,
)


class Combine(BatchedTextMemory):
    """Two text memories, such as a summary and retrieval, read in one prompt."""

    first: TextMemory = option(REQUIRED, "a text memory, such as [summarise]", names="strategy")
    second: TextMemory = option(REQUIRED, "another, such as [rag,k=3]", names="strategy")

    @property
    def _members(self) -> tuple[TextMemory, TextMemory]:
        return self.first, self.second

    @property
    def miss_cause(self) -> EvidenceLoss:
        """The members' `miss_cause` that comes first in `_MISS_CAUSE_PRECEDENCE`."""
        return min((member.miss_cause for member in self._members), key=_MISS_CAUSE_PRECEDENCE.index)

    def prepare(self) -> None:
        super().prepare()
        for member in self._members:
            if reason := self._explain_invalid_member(member):
                raise InputError(f"combine cannot hold {member.label}: {reason}")
        if self.first == self.second:
            raise InputError(f"{self.label}: second= has no effect, since it is the same memory as first=")

    def _explain_invalid_member(self, member: Memory) -> str | None:
        if not isinstance(member, TextMemory):
            return "it is not a text memory, so it recalls no text to share a prompt with another's"
        if member.evidence_only:
            return "it needs each question's gold evidence, which a strategy never sees"
        if type(member).read is not TextMemory.read:
            return "it defines read(), which would have no effect, since combine calls only recall()"
        note_options = member.get_explicit_note_options()
        if note_options.get("reading", "").lower() == self.reading:
            del note_options["reading"]
        if note_options:
            return (
                f"its {next(iter(note_options))}= has no effect, since a member only recalls; "
                "give reading= and note_tokens= to the outermost combine"
            )
        return None

    def unsuited(self, backbone: Backbone) -> str | None:
        reasons = (f"{member.label}: {reason}" for member in self._members if (reason := member.unsuited(backbone)))
        return next(reasons, None)

    def create_member_reader(self, reader: Reader) -> Reader:
        return HalfReader(reader)

    def write(self, session: Session) -> None:
        for member in self._members:
            member.write(session)

    def compute_recalls(self, questions: Sequence[Question]) -> list[Recall]:
        return list(map(self._merge_recalls, questions, *(member.recall_batch(questions) for member in self._members)))

    def footprint(self) -> Footprint:
        return Footprint(*map(sum, zip(*(astuple(member.footprint()) for member in self._members), strict=True)))

    def _merge_recalls(self, question: Question, first: Recall, second: Recall) -> Recall:
        token_budget = self.reader.get_token_budget(templates.build_question_suffix(question))
        merged = merge_within_budget(first.excerpts, second.excerpts, token_budget, self.reader.count_tokens)
        return Recall(
            merged.excerpts,
            first.failure or second.failure,
            first.notes + second.notes,
            merged.dropped_count + first.dropped_count + second.dropped_count,
            max(first.working_bytes or 0, second.working_bytes or 0) or None,
            [*first.candidates, *first.excerpts, *second.candidates, *second.excerpts],
        )
