"""A complete memory strategy. Run it from this directory:

memspan run --task needle --strategy newest_sessions:NewestSessions,count=3 --model twin:attention
"""

from collections import deque

from memspan import Excerpt, Footprint, Question, Session, TextMemory, option, render


class NewestSessions(TextMemory):
    """The last `count` sessions, untruncated."""

    count: int = option(4, "sessions to keep")

    def start(self) -> None:
        self.transcripts: deque[str] = deque(maxlen=self.count)

    def write(self, session: Session) -> None:
        self.transcripts.append(render(session))

    def recall(self, question: Question) -> list[Excerpt]:
        # Newest first, so that the oldest is the one dropped if the model's window is too small.
        return [Excerpt(text, position) for position, text in enumerate(self.transcripts)][::-1]

    def footprint(self) -> Footprint:
        return Footprint(text=sum(len(text.encode()) for text in self.transcripts))
