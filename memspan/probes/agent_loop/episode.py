"""Interleaves a probe's facts, as notes, with the thoughts that an agent generates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from memspan.episodes import Ask, Checkpoint, Episode, ThoughtGenerator
from memspan.events import Question, Session, Turn
from memspan.probes.agent_loop.collapse import CollapseDetector
from memspan.probes.agent_loop.mentions import MentionTracker
from memspan.probes.base import ProbeEpisode
from memspan.probes.filler.self_talk import STEP_INSTRUCTIONS
from memspan.probes.stream import measure_session
from memspan.text.sentences import split_verbatim
from memspan.text.transcript import render

MIN_THOUGHT_TOKENS = 16
_MAX_SENTENCE_BYTES = 1 << 12


@dataclass(frozen=True)
class LoopSettings:
    goal: str
    thought_tokens: int
    temperature: float

    def format_request(self, step_index: int) -> str:
        """It contains no earlier thought, which would be a memory beside the one under test."""
        return (
            f"You are an agent working alone, and the history holds your notes and thoughts. Your goal is to "
            f"{self.goal}. {STEP_INSTRUCTIONS[step_index % len(STEP_INSTRUCTIONS)]} Write one short paragraph."
        )


@dataclass(frozen=True)
class AgentEpisode(Episode):
    """`schedule` is the probe's own episode. Its facts and questions are kept, and thoughts replace its filler.

    So in every arm a fact enters at the same length, and a checkpoint has the same questions.
    """

    schedule: ProbeEpisode
    settings: LoopSettings

    endless: ClassVar[bool] = True

    def events(self) -> Iterator[Session | Checkpoint]:
        """The notes and questions, with no thoughts."""
        return self.run_loop(lambda request: "")

    def run_loop(self, generate_thought: ThoughtGenerator) -> Iterator[Session | Checkpoint]:
        loop = _Loop(self.schedule, self.settings, generate_thought)
        for event in self.schedule.events():
            if isinstance(event, Session):
                yield from loop.replace_session(event)
            else:
                yield loop.update_checkpoint(event)


class _Loop:
    def __init__(self, schedule: ProbeEpisode, settings: LoopSettings, generate_thought: ThoughtGenerator) -> None:
        self._settings, self._generate_thought = settings, generate_thought
        self._schedule, self._tokenizer = schedule, schedule.tokenizer
        self._mentions, self._collapse = MentionTracker(schedule.probe, schedule.seed), CollapseDetector()
        self._session_count = self._step_count = self._token_count = 0
        self._token_budget = 0  # the scheduled tokens that no note or step has used
        self._prefix_tokens = self._tokenizer.count(render(self._make_session("")))

    def replace_session(self, scheduled_session: Session) -> Iterator[Session]:
        """Yield the session's facts as one note, and then thoughts until they have used the session's tokens."""
        self._token_budget += self._tokenizer.count(render(scheduled_session))
        if note := " ".join(turn.text for turn in scheduled_session.turns if turn.role == "assistant"):
            statements = self._schedule.list_statements(int(scheduled_session.id))
            session, positions = self._append_session(note, statements)
            for statement, position in zip(statements, positions, strict=True):
                self._mentions.add_statement(statement, position, session.id)
            yield session
        while (max_tokens := self._token_budget - self._prefix_tokens) >= MIN_THOUGHT_TOKENS:
            max_tokens = min(max_tokens, self._settings.thought_tokens)
            thought = self._fit_thought(self._generate_thought(self._build_request(max_tokens)), max_tokens)
            self._step_count += 1
            self._collapse.add_thought(thought)
            if thought:
                sentences = list(map(str.strip, split_verbatim(thought, _MAX_SENTENCE_BYTES)))
                session, positions = self._append_session(thought, sentences)
                for sentence, position in zip(sentences, positions, strict=True):
                    self._mentions.add_thought_sentence(sentence, position)
                yield session
            else:  # it uses its whole limit, so that the loop ends
                self._token_budget -= max_tokens

    def update_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        return Checkpoint(checkpoint.length, self._token_count, tuple(map(self._update_ask, checkpoint.asks)))

    def _build_request(self, max_tokens: int) -> Question:
        return Question(
            self._settings.format_request(self._step_count),
            max_tokens=max_tokens,
            had_stop=True,  # so that Chain-of-Note writes its notes in a call of their own
            temperature=self._settings.temperature,
            seed=f"{self._schedule.seed}/{self._step_count}",
        )

    def _fit_thought(self, reply: str, max_tokens: int) -> str:
        """Return one line, so that a thought cannot pass for another turn. The model's tokens can be longer."""
        return self._tokenizer.head(" ".join(reply.split()), max_tokens).strip()

    def _make_session(self, text: str) -> Session:
        return Session(str(self._session_count), None, (Turn("assistant", text),))

    def _append_session(self, text: str, sentences: list[str]) -> tuple[Session, list[int]]:
        """Return the session of `text`, and the position of each of its `sentences` in the history."""
        session = self._make_session(text)
        _, token_count, offsets = measure_session(session, sentences, self._tokenizer)
        positions = [self._token_count + offset for offset in offsets]
        self._session_count += 1
        self._token_count += token_count
        self._token_budget -= token_count
        return session, positions

    def _update_ask(self, ask: Ask) -> Ask:
        ask = replace(ask, is_loop_collapsed=self._collapse.has_collapsed)
        statements = [session.turns[0].text for session in ask.evidence]
        if not statements:
            return ask
        facts = [self._mentions.get_fact(statement) for statement in statements]
        return replace(
            ask,
            evidence=tuple(
                replace(session, id=fact.session_id, date=None)
                for session, fact in zip(ask.evidence, facts, strict=True)
            ),
            restatements=tuple(tuple(fact.restatements) for fact in facts[: len(ask.quotes)]),
            evidence_age=self._token_count - min(fact.position for fact in facts),
            mention_age=self._token_count - min(fact.last_position for fact in facts),
        )
