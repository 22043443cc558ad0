"""The reader that every strategy shares, so that arms differ only in their memory."""

import logging
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, Literal, Self

from memspan.backbones.base import Backbone, BaseContext, CacheSettings, Completion, Prompt, TextScore
from memspan.errors import CallFailed, summarise_exception
from memspan.events import DEFAULT_REPLY_TOKENS, Answer, Excerpt, Question, Reply
from memspan.inference.chat import build_chat_prompt, generate_usable_reply
from memspan.inference.journal import Journal
from memspan.memory_strategies import templates
from memspan.memory_strategies.excerpts import fit_excerpts, join_excerpts
from memspan.text.fitting import find_longest_fit
from memspan.text.reference_tokenizer import ReferenceTokenizer

ExcerptLists = Sequence[Sequence[Excerpt]]  # one list per question

_MIN_SHARED_CONTEXT_QUESTIONS = 4  # a smaller group with identical excerpts is faster in the common batch
# Token budgets are rounded to this step, so that questions of similar length get identical text and share its cache.
_BUDGET_STEP_TOKENS = 32
_JOIN_MARGIN_TOKENS = 4
_TOKEN_COUNTS = range(1, 1 << 40)  # searched for the largest that fits a memory budget


@dataclass(frozen=True)
class _GenerateCall:
    context: BaseContext | None
    prompts: dict[Question, Prompt]


class Reader:
    """Leaving a `with` block on it closes every memory that was started with it."""

    def __init__(
        self,
        backbone: Backbone,
        journal: Journal,
        reference_tokenizer: ReferenceTokenizer,
        keep_prompts: bool = False,
        memory_budget: int | None = None,
        *,
        is_plain_text: bool = False,
        is_closed_loop: bool = False,
    ) -> None:
        self.backbone, self.journal, self.yardstick = backbone, journal, reference_tokenizer
        self.keep_prompts = keep_prompts
        self.memory_budget = memory_budget  # the limit on each answer's `working_bytes`
        # If set, nothing is generated: a question's text continues the recalled text, and `score_continuation` follows.
        self.is_plain_text = is_plain_text
        self.is_closed_loop = is_closed_loop  # if so, the memory is read after every write
        self._calls: list[_GenerateCall] = []
        self.count_tokens = lru_cache(1024)(backbone.count)
        self.exit_stack = ExitStack()  # of the memories' `close` methods
        self._recall_budgets: dict[Prompt, int | None] = {}  # by question suffix

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.exit_stack.close()
        except Exception as error:  # the episode's answers are stored already, and remain valid
            message = f"a memory's close() raised {type(error).__name__}: {summarise_exception(error)}"
            logging.getLogger(__name__).warning(message)

    def generate_reply(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        model: Backbone | None = None,
        max_tokens: int = DEFAULT_REPLY_TOKENS,
        temperature: float = 0.0,
        seed: str = "",
        is_usable: Callable[[str], bool] = lambda _: True,
        format_stub: Callable[[str], str] = str,
    ) -> str:
        """Return the reply of `model`, by default the reader's, to chat `messages`, or raise CallFailed.

        In a dry run or a conformance check the reply is arbitrary text, which `format_stub` makes usable.
        """
        prompt = replace(build_chat_prompt(messages), max_tokens=max_tokens, temperature=temperature, seed=seed)
        if self.journal.dispatcher.has_stub_replies:
            return format_stub(generate_usable_reply(self.journal, model or self.backbone, prompt, lambda _: True))
        return generate_usable_reply(self.journal, model or self.backbone, prompt, is_usable)

    @contextmanager
    def limit_recall(self, questions: Sequence[Question], suffixes: Sequence[Prompt]) -> Iterator[None]:
        """Inside the block, the token budget of each question is that of its entry in `suffixes`."""
        previous_budgets = self._recall_budgets
        self._recall_budgets = previous_budgets | {
            templates.build_question_suffix(question): self.get_token_budget(suffix)
            for question, suffix in zip(questions, suffixes, strict=True)
        }
        try:
            yield
        finally:
            self._recall_budgets = previous_budgets

    def open_context(self, cache_settings: CacheSettings | None = None) -> BaseContext:
        context = self.journal.open(self.backbone, cache_settings)
        if self.is_plain_text:
            context.use_plain_text()
        else:
            context.extend(templates.INTRODUCTION)
        return context

    def predict_working_bytes(self, excerpts: Sequence[Excerpt]) -> int | None:
        """Return the size of the model's cache or state for `excerpts`, if it is known."""
        text = self._join_excerpts(excerpts) if self.has_growing_state else ""
        return self.backbone.predict_state_bytes(self.count_tokens(text) if text else 0)

    def exceeds_budget(self, working_bytes: int | None) -> bool:
        return self.memory_budget is not None and (working_bytes or 0) > self.memory_budget

    @cached_property
    def has_growing_state(self) -> bool:
        """Whether the model's state is known to grow with the recalled text."""
        return not self.backbone.has_fixed_state and self.backbone.predict_state_bytes(0) is not None

    @cached_property
    def max_recalled_tokens(self) -> int | None:
        """The most model tokens whose cache fits `memory_budget`; None if any number of them does."""
        if self.memory_budget is None or not self.has_growing_state:
            return None
        predict_bytes = self.backbone.predict_state_bytes
        token_count = bisect_left(_TOKEN_COUNTS, True, key=lambda count: self.exceeds_budget(predict_bytes(count)))
        return token_count if token_count < len(_TOKEN_COUNTS) else None

    def get_token_budget(self, suffix: Prompt) -> int | None:
        """Return the model tokens available for history, within the memory budget and the window.

        The window also holds `suffix`, the chat template and the reply.
        """
        if suffix in self._recall_budgets:
            return self._recall_budgets[suffix]
        window = self.backbone.max_window
        if window is None:
            return self.max_recalled_tokens
        required_tokens = _JOIN_MARGIN_TOKENS + (
            self.backbone.count(suffix.text) + suffix.max_tokens
            if self.is_plain_text
            else self.backbone.count_required_tokens(build_prompt((), suffix))
        )
        token_budget = max(window - math.ceil(required_tokens / _BUDGET_STEP_TOKENS) * _BUDGET_STEP_TOKENS, 0)
        return token_budget if self.max_recalled_tokens is None else min(token_budget, self.max_recalled_tokens)

    def fit_excerpts(self, excerpts: Sequence[Excerpt], suffix: Prompt) -> Sequence[Excerpt]:
        """Return the highest-ranked `excerpts` that fit the window and the memory budget."""
        token_budget = self.get_token_budget(suffix) if excerpts else None
        if token_budget is None:
            return excerpts
        fitted_excerpts = fit_excerpts(excerpts, token_budget, self.count_tokens)
        # Joined texts can have more tokens than their sum.
        while (
            self.memory_budget
            and fitted_excerpts[1:]
            and self.exceeds_budget(self.predict_working_bytes(fitted_excerpts))
        ):
            fitted_excerpts.pop()
        return fitted_excerpts

    def find_longest_fit(self, slice_text: Callable[[int], str], max_length: int, token_budget: int) -> str:
        """Return the longest `slice_text(length)`, `length <= max_length`, within `token_budget` model tokens."""
        return find_longest_fit(slice_text, max_length, token_budget, self.backbone.count)

    def answer_questions(
        self,
        questions: Sequence[Question],
        excerpt_lists: ExcerptLists,
        suffixes: Sequence[Prompt] | None = None,
        allow_dropping: bool = True,
    ) -> list[Answer]:
        """Answer each question from its entry in `excerpt_lists`. `suffixes` override the default question template."""
        suffixes = suffixes or list(map(self._build_suffix, questions))
        fitted_lists = [
            tuple(self.fit_excerpts(excerpts, suffix) if allow_dropping else excerpts)
            for excerpts, suffix in zip(excerpt_lists, suffixes, strict=True)
        ]
        indices_by_excerpts: dict[tuple[Excerpt, ...], list[int]] = defaultdict(list)
        for index, excerpts in enumerate(fitted_lists):
            indices_by_excerpts[excerpts].append(index)
        working_bytes = {excerpts: self.predict_working_bytes(excerpts) for excerpts in indices_by_excerpts}
        completions: dict[int, Completion] = {}
        for excerpts, indices in indices_by_excerpts.items():
            if self.exceeds_budget(working_bytes[excerpts]):
                completions |= dict.fromkeys(indices, Completion(status="overflow"))
            elif (
                self.is_plain_text
                or len(indices) >= _MIN_SHARED_CONTEXT_QUESTIONS
                or len(indices) == len(questions) > 1
            ):
                context = self.open_context()
                context.extend(self._join_excerpts(excerpts))
                requests = [(questions[index], suffixes[index]) for index in indices]
                completions |= zip(indices, self._generate_completions(context, requests), strict=True)
        pending_indices = [index for index in range(len(questions)) if index not in completions]
        requests = [(questions[index], build_prompt(fitted_lists[index], suffixes[index])) for index in pending_indices]
        completions |= zip(pending_indices, self._generate_completions(None, requests), strict=True)
        return [
            self._build_answer(
                completions[index],
                excerpts,
                excerpts,
                suffixes[index],
                len(excerpt_lists[index]) - len(excerpts),
                working_bytes[excerpts],
            )
            for index, excerpts in enumerate(fitted_lists)
        ]

    def answer_from_context(
        self,
        context: BaseContext,
        questions: Sequence[Question],
        recall_kind: Literal["everything", "state"],
        transcript: str,
        working_bytes: int | None = None,
    ) -> list[Answer]:
        """Answer from a `context` that contains the history. `transcript` is that history if `keep_prompts` is set.

        `working_bytes` is by default the size of the context's cache or state.
        """
        if working_bytes is None:
            working_bytes = context.get_usage().state_bytes or None
        if self.exceeds_budget(working_bytes):
            return [Answer(status="overflow")] * len(questions)
        requests = [(question, self._build_suffix(question)) for question in questions]
        return [
            self._build_answer(completion, recall_kind, (Excerpt(transcript),), suffix, 0, working_bytes)
            for completion, (_, suffix) in zip(self._generate_completions(context, requests), requests, strict=True)
        ]

    def score_replies(self, replies: Sequence[tuple[Question, str]]) -> list[float | None]:
        """Score `replies` under the prompts of the reads since `discard_prompts`. Called by the driver."""
        scores: dict[int, float | None] = {}
        for call in self._calls:
            if indices := [index for index, (question, _) in enumerate(replies) if question in call.prompts]:
                prompts = [call.prompts[replies[index][0]] for index in indices]
                reply_texts = [replies[index][1] for index in indices]
                call_scores = (
                    call.context.score(prompts, reply_texts)
                    if call.context
                    else self.journal.score(self.backbone, prompts, reply_texts)
                )
                scores.update(zip(indices, call_scores, strict=True))
        return [scores.get(index) for index in range(len(replies))]

    def discard_prompts(self) -> None:
        self._calls = []

    def score_continuation(self, question: Question, text: str, spans: Sequence[tuple[int, int]]) -> TextScore | None:
        """Score `text` after the last read of `question`; None on overflow. Called by the driver."""
        context = next((call.context for call in reversed(self._calls) if question in call.prompts), None)
        if context is None:
            raise CallFailed("the strategy did not pass the question to its reader, so no text can be scored")
        with self.journal.cost_counter.attribute_charges([question]):
            return context.score_text(question.text, text, spans)

    def _join_excerpts(self, excerpts: Sequence[Excerpt]) -> str:
        if self.is_plain_text:  # each passage starts with its own whitespace
            return "".join(excerpt.text for excerpt in sorted(excerpts, key=attrgetter("position")))
        return join_excerpts(excerpts)

    def _render_prompt(self, excerpts: Sequence[Excerpt], suffix: Prompt) -> str:
        if self.is_plain_text:
            return self._join_excerpts(excerpts) + suffix.text
        return self.backbone.render(build_prompt(excerpts, suffix))

    def _build_suffix(self, question: Question) -> Prompt:
        suffix = templates.build_question_suffix(question)
        return replace(suffix, text=question.text) if self.is_plain_text else suffix

    def _generate_completions(
        self, context: BaseContext | None, requests: list[tuple[Question, Prompt]]
    ) -> list[Completion]:
        if not requests:
            return []
        # Such a backbone rejects `generate`, since a standalone prompt may be a request to write notes or summaries.
        if context is None and not self.backbone.can_read:
            context = self.journal.open(self.backbone)
        self._calls.append(_GenerateCall(context, dict(requests)))
        if self.is_plain_text:
            return [Completion()] * len(requests)
        prompts = [prompt for _, prompt in requests]
        with self.journal.cost_counter.attribute_charges([question for question, _ in requests]):
            return context.generate(prompts) if context else self.journal.generate(self.backbone, prompts)

    def _build_answer(
        self,
        completion: Completion,
        recalled_content: tuple[Excerpt, ...] | Literal["everything", "state"],
        prompt_excerpts: Sequence[Excerpt],
        suffix: Prompt,
        dropped_count: int,
        working_bytes: int | None,
    ) -> Answer:
        return Answer(
            **{field.name: getattr(completion, field.name) for field in fields(Reply)},
            model_text=completion.text,
            recalled=recalled_content,
            dropped=dropped_count,
            working_bytes=working_bytes,
            prompt=self._render_prompt(prompt_excerpts, suffix) if self.keep_prompts else None,
        )


class HalfReader(Reader):
    """The reader of one of two memories that share a prompt. It reports half of `parent`'s token budgets."""

    def __init__(self, parent: Reader) -> None:
        super().__init__(parent.backbone, parent.journal, parent.yardstick, parent.keep_prompts, parent.memory_budget)
        self._parent, self.count_tokens, self.exit_stack = parent, parent.count_tokens, parent.exit_stack
        self.max_recalled_tokens = _halve_budget(parent.max_recalled_tokens)

    def get_token_budget(self, suffix: Prompt) -> int | None:
        return _halve_budget(self._parent.get_token_budget(suffix))


def _halve_budget(token_budget: int | None) -> int | None:
    return token_budget and max((token_budget - _JOIN_MARGIN_TOKENS) // 2, 1)


def build_prompt(excerpts: Sequence[Excerpt], suffix: Prompt) -> Prompt:
    return replace(suffix, text=templates.INTRODUCTION + join_excerpts(excerpts) + suffix.text)
