"""Control strategies: the lower and upper baselines for the other strategies."""

from typing import ClassVar

from memspan.events import EvidenceLoss, Excerpt, Footprint, Question, Session
from memspan.memory_strategies.base import count_text_bytes
from memspan.memory_strategies.text_memory import TextMemory
from memspan.text.transcript import render


class NoMemory(TextMemory):
    """Control: no history at all."""

    @property
    def miss_cause(self) -> EvidenceLoss:
        return EvidenceLoss.NEVER_STORED

    def write(self, session: Session) -> None:
        pass

    def recall(self, question: Question) -> list[Excerpt]:
        return []

    def footprint(self) -> Footprint:
        return Footprint()


class Oracle(TextMemory):
    """Control: each question's evidence alone."""

    evidence_only: ClassVar[bool] = True

    def start(self) -> None:
        self._text = ""

    def write(self, session: Session) -> None:
        self._text += render(session)

    def recall(self, question: Question) -> list[Excerpt]:
        return [Excerpt(self._text)]

    def footprint(self) -> Footprint:
        return Footprint(text=count_text_bytes(self._text))
