"""Streams one episode through one memory, once, and answers at each checkpoint."""

import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import NamedTuple, Protocol

from memspan.episodes import Ask, Checkpoint, Episode
from memspan.errors import CallFailed, MemspanError, summarise_exception
from memspan.events import Answer, Question, Session
from memspan.inference.costs import Cost, CostTotal
from memspan.inference.thoughts import Thought, ThoughtLog
from memspan.memory_strategies.base import Memory
from memspan.memory_strategies.reader import Reader
from memspan.specs.plug_in_source import get_source_files
from memspan.store import Row
from memspan.store.writing import SavedMemory
from memspan.sweep.answering import AnswerResult, AskBatch, enforce_budget
from memspan.sweep.rows import Costs, make_row

_QUESTIONS_PER_COMMIT = 256
_MAX_PROMPT_TOKENS_PER_COMMIT = 1 << 24
_PROGRESS_INTERVAL_SECONDS = 1.0
SECONDS_BETWEEN_SAVES = 15.0


class ResultSink(Protocol):
    """Receives one episode's results: the store, or the driver process that holds it."""

    def get_answered(self) -> set[tuple[int, str]]: ...
    def add_rows(self, rows: Sequence[Row]) -> None: ...
    def load_memory(self) -> SavedMemory | None: ...
    def save_memory(self, saved_memory: SavedMemory | None) -> None: ...
    def report_progress(self, token_count: int) -> None:
        """About `token_count` of the episode's tokens have been processed."""


class CheckpointOutline(NamedTuple):
    session_count: int  # the sessions that precede it
    question_keys: list[tuple[int, str]]  # its length with each question id


class _PendingCheckpoint(NamedTuple):
    checkpoint_index: int
    session_count: int  # the sessions that precede it


class EpisodeRun:
    def __init__(
        self,
        episode: Episode,
        strategy: Memory,
        reader: Reader,
        sink: ResultSink,
        loglik: bool,
        has_prices: bool,
        part_keys: tuple[str, ...] = (),
        outline: list[CheckpointOutline] | None = None,
    ) -> None:
        """`part_keys` identify the arm in the journal of a closed loop's thoughts.

        `outline` is filled when first needed. Arms with the same history share it, so that resuming generates it once.
        """
        self._outline = [] if outline is None else outline
        self._episode, self._strategy, self._reader, self._sink = episode, strategy, reader, sink
        self._loglik, self._has_prices = loglik, has_prices
        self._memory = strategy
        self._write_cost = CostTotal()
        self._write_error: str | None = None  # after a failed write the memory stays incomplete
        self._session_count = self._restored_session_count = 0
        self._thought_log = ThoughtLog(reader.journal.replies, part_keys, reader.memory_budget, episode.id)
        self._has_loop_overflowed = False  # the loop has stopped, so the later history is incomplete
        self._last_save_time = time.monotonic()
        self._has_saved_memory = False

    def run(self, load_models: Callable[[], None] = lambda: None) -> None:
        """`load_models` is not called if every question is already answered."""
        answered_keys = self._sink.get_answered()
        pending_checkpoints = self._find_pending_checkpoints(answered_keys) if answered_keys else None
        if pending_checkpoints == []:
            return
        load_models()
        with self._capture_write_error():
            self._memory = self._strategy.create_instance(self._reader)
        self._restored_session_count = self._restore_memory(pending_checkpoints)
        remaining_checkpoints = pending_checkpoints[-1].checkpoint_index + 1 if pending_checkpoints else math.inf
        token_count, last_report_time = 0, time.monotonic()
        for event in self._episode.run_loop(self._generate_thought):
            if isinstance(event, Session):
                self._session_count += 1
                token_count += sum(len(turn.text) for turn in event.turns) // 4
                if self._session_count > self._restored_session_count:
                    self._write_session(event)
                # A lazy memory buffers text and works at the checkpoint, so only slow writes count as progress.
                if time.monotonic() - last_report_time > _PROGRESS_INTERVAL_SECONDS:
                    self._sink.report_progress(token_count)
                    last_report_time = time.monotonic()
            else:
                self._answer_checkpoint(
                    event, [ask for ask in event.asks if (event.length, ask.id) not in answered_keys]
                )
                self._sink.report_progress(token_count := event.history_tokens)
                last_report_time = time.monotonic()
                if not (remaining_checkpoints := remaining_checkpoints - 1):
                    break
        if self._has_saved_memory:  # the final state is kept only if a longer run could continue from it
            self._save_memory() if self._episode.endless else self._sink.save_memory(None)

    def _find_pending_checkpoints(self, answered_keys: set[tuple[int, str]]) -> list[_PendingCheckpoint]:
        if not self._outline:
            self._outline += list(self._iter_outline())
        return [
            _PendingCheckpoint(checkpoint_index, session_count)
            for checkpoint_index, (session_count, question_keys) in enumerate(self._outline)
            if not answered_keys.issuperset(question_keys)
        ]

    def _iter_outline(self) -> Iterator[CheckpointOutline]:
        session_count = 0
        for event in self._episode.run_loop(self._thought_log.get_stored_text):
            if isinstance(event, Session):
                session_count += 1
            else:
                yield CheckpointOutline(session_count, [(event.length, ask.id) for ask in event.asks])

    def _restore_memory(self, pending_checkpoints: list[_PendingCheckpoint] | None) -> int:
        """Restore a saved state that no pending checkpoint precedes, and return its session count."""
        saved_memory = None if self._write_error or self._reader.keep_prompts else self._sink.load_memory()
        if saved_memory is None:
            return 0
        if saved_memory.session_count > (pending_checkpoints or self._find_pending_checkpoints(set()))[0].session_count:
            return 0
        self._memory.restore_state(saved_memory.memory)
        self._write_cost = CostTotal(saved_memory.write_seconds, Cost(saved_memory.write_tokens))
        self._has_saved_memory = True
        return saved_memory.session_count

    def _generate_thought(self, request: Question) -> str:
        """Return the stored thought, or else read one from the memory. Its cost is part of writing the history."""
        thought = self._thought_log.load_thought(request.seed)
        if thought is None and not (self._write_error or self._has_loop_overflowed):
            with self._capture_write_error():
                thought = self._read_thought(request)
        if thought and self._session_count >= self._restored_session_count:  # a restored total has the earlier ones
            self._write_cost.seconds += thought.seconds
            self._write_cost.cost += Cost(thought.tokens, thought.usd)
        return thought.text if thought else ""

    def _read_thought(self, request: Question) -> Thought | None:
        cost_counter, total = self._reader.journal.cost_counter, CostTotal()
        with self._write_cost.measure_cost(cost_counter):  # so that a lazy memory is charged for its text only once
            self._memory.footprint()
        with total.measure_cost(cost_counter):
            answer = enforce_budget(self._memory.read([request])[0], self._reader)
        self._reader.discard_prompts()
        if answer.status == "error":
            raise CallFailed(f"a thought failed: {answer.error}")
        if answer.status == "overflow":
            self._has_loop_overflowed = True
            return None
        thought = Thought(answer.text, total.seconds, total.cost.tokens, total.cost.usd)
        self._thought_log.save_thought(request.seed, thought)
        return thought

    def _write_session(self, session: Session) -> None:
        if self._write_error or self._strategy.evidence_only:
            return
        with self._capture_write_error():
            with self._write_cost.measure_cost(self._reader.journal.cost_counter):
                self._memory.write(session)
            if time.monotonic() - self._last_save_time > SECONDS_BETWEEN_SAVES:
                self._save_memory()

    @contextmanager
    def _capture_write_error(self) -> Iterator[None]:
        try:
            yield
        except MemspanError:
            raise
        except Exception as error:
            self._write_error = _describe_error(error, self._strategy)

    def _save_memory(self) -> None:
        with self._write_cost.measure_cost(self._reader.journal.cost_counter):
            state = None if self._write_error else self._memory.save_state()
        total = self._write_cost
        if state is not None and not total.cost.usd:  # money is not saved, so a paid memory resumes from the journal
            self._sink.save_memory(SavedMemory(self._session_count, total.seconds, total.cost.tokens, state))
            self._has_saved_memory = True
        self._last_save_time = time.monotonic()

    def _answer_checkpoint(self, checkpoint: Checkpoint, asks: list[Ask]) -> None:
        batch_size = _QUESTIONS_PER_COMMIT
        if self._reader.keep_prompts:  # each row then holds a whole prompt until it is committed
            batch_size = min(max(_MAX_PROMPT_TOKENS_PER_COMMIT // max(checkpoint.history_tokens, 1), 1), batch_size)
        for batch_asks in batched(asks, batch_size):
            batch, write_total, rows = AskBatch(batch_asks, self._memory, self._reader), self._write_cost, []
            results = self._answer_batch(batch, checkpoint)
            for ask, result, read_cost in zip(batch_asks, results, batch.read_costs, strict=True):
                read_seconds = batch.total.seconds / len(batch_asks)
                costs = Costs(read_seconds, read_cost, write_total.seconds, write_total.cost, self._has_prices)
                rows.append(make_row(self._episode, checkpoint, ask, *result, costs, self._strategy.miss_cause))
            self._sink.add_rows(rows)

    def _answer_batch(self, batch: AskBatch, checkpoint: Checkpoint) -> list[AnswerResult]:
        answer = Answer(status="error", error=self._write_error) if self._write_error else Answer(status="overflow")
        try:
            if not (self._write_error or self._has_loop_overflowed):
                return batch.answer_asks(checkpoint.history_tokens, self._write_cost, self._loglik)
        except MemspanError:
            raise
        except Exception as error:  # a failure is stored as an error, never scored as a wrong answer
            answer = Answer(status="error", error=_describe_error(error, self._strategy))
        return [AnswerResult(answer)] * len(batch.read_costs)


def _describe_error(error: Exception, strategy: Memory) -> str:
    if isinstance(error, CallFailed):
        return str(error)
    # The innermost frame in a plug-in's own files is more useful to its author than one in a library.
    frames, plug_in_files = traceback.extract_tb(error.__traceback__), get_source_files(type(strategy)).values()
    frame = next((frame for frame in reversed(frames) if Path(frame.filename) in plug_in_files), frames[-1])
    return f"{type(error).__name__}: {summarise_exception(error)} ({Path(frame.filename).name}, line {frame.lineno})"
