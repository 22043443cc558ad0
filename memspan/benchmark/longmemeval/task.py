from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from memspan.benchmark.evidence_age import compute_evidence_age
from memspan.benchmark.longmemeval.compiler import get_compiler
from memspan.benchmark.longmemeval.corpus import Corpus, Entry, SessionRef, open_corpus, resolve_data_path
from memspan.benchmark.sampling import LENGTHS_VARIANT, RESAMPLED_VARIANT, sample_stratified
from memspan.episodes import Ask, Checkpoint, Episode, Scope, Selection, Task
from memspan.errors import InputError
from memspan.events import DEFAULT_REPLY_TOKENS, Question, Session
from memspan.specs import REQUIRED, Builder, Size, format_size, option

_BYTES_PER_TOKEN = 4.5  # for the progress bar only


class LongMemEval(Task):
    """LongMemEval: questions about long chat histories, unmodified or compiled to any length."""

    target: str = option(REQUIRED, "oracle, s, m, or a file", identity=False)
    evidence: Literal["spread", "early", "late"] = option("spread", "its position in a compiled history")
    answer_tokens: Size = option(DEFAULT_REPLY_TOKENS, "the maximum length of an answer")

    @cached_property
    def corpus(self) -> Corpus:
        return open_corpus(resolve_data_path(self.target))

    def prepare(self) -> None:
        _ = self.corpus

    def fingerprint(self) -> dict[str, Any]:
        return {"sha256": self.corpus.checksum}

    def select(self, scope: Scope) -> Selection:
        if scope.facts:
            raise InputError("--facts applies only to probes; use --lengths with longmemeval")
        entries, notes = [entry for entry in self.corpus.entries.values() if not entry.lacks_evidence], list[str]()
        if incomplete_ids := [entry.id for entry in self.corpus.entries.values() if entry.lacks_evidence]:
            notes.append(
                f"{len(incomplete_ids)} questions, such as {incomplete_ids[0]}, "
                "lack their evidence sessions and are left out"
            )
        if not entries:
            raise InputError(f"{self.corpus.path}: no question has its answer_session_ids among its sessions")
        # The sample is drawn before `scope.lengths` excludes any question, so that it is the same at all lengths.
        is_sampled = scope.limit is not None and scope.limit < len(entries)
        entries, excluded_ids = sample_entries(entries, scope.limit, scope.seed), list[str]()
        if scope.lengths:
            compiler = get_compiler(self.corpus, scope.yardstick)
            excluded_ids = [
                entry.id
                for entry in self.corpus.entries.values()
                if compiler.count_evidence_tokens(entry) > scope.lengths[0]
            ]
            entries, exclusion_notes = self._filter_by_length(entries, scope)
            notes += exclusion_notes + self._check_filler(entries, scope)
        episodes = [
            QuestionEpisode(
                id=f"{entry.id}@{length}" if length else entry.id,
                stream=entry.id,
                tokens=length
                or round(
                    sum(self.corpus.spool.get_byte_count(session_ref.spool_index) for session_ref in entry.haystack)
                    / _BYTES_PER_TOKEN
                ),
                task=self,
                length=length,
                scope=scope,
            )
            for entry in entries
            for length in scope.lengths or (0,)
        ]
        return Selection(
            episodes,
            tuple(notes),
            variant=LENGTHS_VARIANT if scope.lengths else "",
            excluded_streams=tuple(excluded_ids),
            format1_variant=RESAMPLED_VARIANT if is_sampled else None,
        )

    def _filter_by_length(self, entries: list[Entry], scope: Scope) -> tuple[list[Entry], list[str]]:
        """Select one question set for all lengths, so that question difficulty is not confounded with length."""
        compiler, min_length = get_compiler(self.corpus, scope.yardstick), scope.lengths[0]
        evidence_tokens = {entry.id: compiler.count_evidence_tokens(entry) for entry in entries}
        usable_entries = [entry for entry in entries if evidence_tokens[entry.id] <= min_length]
        if not usable_entries:
            raise InputError(
                f"a length of {min_length:,} is too short for the evidence of every selected question in "
                f"{self.corpus.path}; the minimum is {min(evidence_tokens.values()):,} tokens"
            )
        excluded_count = len(entries) - len(usable_entries)
        note = (
            f"{excluded_count} of {len(entries)} questions are left out at every length, because "
            f"{format_size(min_length)} is too short for their evidence"
        )
        return usable_entries, [note] if excluded_count else []

    def _check_filler(self, entries: list[Entry], scope: Scope) -> list[str]:
        """Raise InputError if the longest histories cannot be filled. Return a note if any of them repeats filler."""
        compiler, max_length = get_compiler(self.corpus, scope.yardstick), scope.lengths[-1]
        message = f"{self.corpus.path} has too little filler for a length of {format_size(max_length)}"
        advice = "Use a file with more, such as longmemeval:s or longmemeval:m."
        if not compiler.has_enough_filler(max_length - min(map(compiler.count_evidence_tokens, entries))):
            raise InputError(f"{message}. {advice}")
        for entry in entries:
            if not compiler.can_fill_history(entry, max_length, scope.seed):
                raise InputError(f"{message}: every session could change the answer to question {entry.id}. {advice}")
        repeating_count = sum(compiler.repeats_filler(entry, max_length, scope.seed) for entry in entries)
        note = (
            f"{repeating_count} of {len(entries)} histories repeat filler sessions at {format_size(max_length)}, "
            "because the file's other sessions could change their answers"
        )
        return [note] if repeating_count else []


@dataclass(frozen=True)
class QuestionEpisode(Episode):
    task: LongMemEval
    length: int  # 0: the unmodified history
    scope: Scope

    @property
    def entry(self) -> Entry:
        return self.task.corpus.entries[self.stream]

    def build_history(self) -> list[tuple[SessionRef, Session]]:
        compiler, entry = get_compiler(self.task.corpus, self.scope.yardstick), self.entry
        session_refs = (
            compiler.compile_history(entry, self.length, self.scope.seed, self.task.evidence)
            if self.length
            else entry.get_sorted_sessions()
        )
        return [
            (session_ref, compiler.load_session(session_ref, index)) for index, session_ref in enumerate(session_refs)
        ]

    def events(self) -> Iterator[Session | Checkpoint]:
        compiler, entry = get_compiler(self.task.corpus, self.scope.yardstick), self.entry
        has_answer_flags = any(session_ref.answer_turn_indices for session_ref in entry.haystack)
        evidence, quotes, token_count, oldest_evidence = [], [], 0, None
        for session_ref, session in self.build_history():
            yield session
            token_count += compiler.count_tokens(session_ref)
            if not session_ref.is_evidence:
                continue
            evidence.append(session)
            # An unanswerable question has related sessions, but no required turns.
            required_turn_indices = (
                ()
                if entry.unanswerable
                else session_ref.answer_turn_indices
                if has_answer_flags
                else range(len(session.turns))
            )
            quotes += [session.turns[turn_index].text for turn_index in required_turn_indices]
            if required_turn_indices and oldest_evidence is None:
                oldest_evidence = session, required_turn_indices[0], token_count
        evidence_age = None
        if oldest_evidence:
            session, turn_index, session_end = oldest_evidence
            evidence_age = compute_evidence_age(
                self.scope.yardstick, session, turn_index, tokens_after=token_count - session_end
            )
        ask = Ask(
            id=entry.id,
            question=Question(entry.question, entry.date, max_tokens=self.task.answer_tokens),
            gold=entry.gold,
            evidence=tuple(evidence),
            quotes=tuple(quotes),
            evidence_age=evidence_age,
        )
        yield Checkpoint(self.length, token_count, (ask,))


def sample_entries(entries: list[Entry], limit: int | None, seed: int) -> list[Entry]:
    """Return a seeded sample, in proportion to the question types, in file order."""
    sampled_ids = {
        entry.id for entry in sample_stratified(entries, limit, seed, lambda entry: (entry.question_type, entry.id))
    }
    return [entry for entry in entries if entry.id in sampled_ids]


def build_task(spec: str) -> LongMemEval:
    task = Builder().build_and_prepare("task", spec)
    if not isinstance(task, LongMemEval):
        raise InputError(f"this command takes a longmemeval task, and '{spec}' is not one")
    return task
