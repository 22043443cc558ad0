"""`--dry-run`: the real strategies on the real histories, with stubs for the models."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import ClassVar

from rich.filesize import decimal

from memspan.backbones.base import Backbone, BaseContext, CacheSettings, Completion, Prompt, TextScore
from memspan.backbones.openai.backbone import OpenAICompatible
from memspan.backbones.openai.truncation import estimate_test_costs
from memspan.episodes import Filler
from memspan.inference.costs import compute_price
from memspan.inference.dispatch import CompletionBatches, Dispatcher
from memspan.inference.journal import InMemoryReplyStore, Journal
from memspan.judges.base import Case, Judge
from memspan.store import Row
from memspan.store.schema import FILE_NAME
from memspan.store.writing import SavedMemory
from memspan.sweep.driver import EpisodeRun
from memspan.sweep.judging import list_unjudged_cases, make_case
from memspan.sweep.plan import Arm, Plan

COLUMNS = ("arm", "answers", "overflow", "calls", "tokens in", "tokens out", "KV or state", "money")


class _StubDispatcher(Dispatcher):
    """Counts each call, and answers it with a reply of the maximum length.

    Only the server can tell whether a prompt near its window fits, so that prompt is sent and billed. It is then
    reported as an overflow if `assumes_overflow` is set.
    """

    has_stub_replies: ClassVar[bool] = True
    is_dry_run: ClassVar[bool] = True

    def __init__(self, assumes_overflow: bool = False) -> None:
        super().__init__()
        self.call_count = self.input_tokens = self.output_tokens = 0
        self.max_tokens_by_cache: dict[tuple[Backbone, CacheSettings | None], int] = {}
        self.server_prompt_sizes: set[tuple[OpenAICompatible, int]] = set()
        self.cost: float | None = None
        self.has_uncertain_overflow = False
        self._assumes_overflow = assumes_overflow
        self._reply_numbers = count()

    def add_calls(self, backbone: Backbone, call_count: int, input_tokens: int, output_tokens: int) -> None:
        self.call_count += call_count
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        if backbone.prices:
            self.cost = (self.cost or 0) + compute_price(backbone, input_tokens, output_tokens)

    def raise_totals_to(self, other: "_StubDispatcher") -> None:
        """Set each total to the larger of its values in this dispatcher and in `other`."""
        self.call_count = max(self.call_count, other.call_count)
        self.input_tokens = max(self.input_tokens, other.input_tokens)
        self.output_tokens = max(self.output_tokens, other.output_tokens)
        self.cost = None if self.cost is None else max(self.cost, other.cost or 0)
        self.server_prompt_sizes |= other.server_prompt_sizes

    def generate(self, backbone: Backbone, prompts: Sequence[Prompt]) -> CompletionBatches:
        with self.local_model_lock:
            completions = [self.make_completion(backbone, prompt, 0) for prompt in prompts]
        yield dict(enumerate(completions))

    def open_context(self, backbone: Backbone, cache_settings: CacheSettings | None = None) -> BaseContext:
        return _StubContext(backbone, self, cache_settings)

    def generate_from_context(self, context: BaseContext, suffixes: Sequence[Prompt]) -> CompletionBatches:
        with self.local_model_lock:
            completions = context.generate(suffixes)
        yield dict(enumerate(completions))

    def make_completion(
        self,
        backbone: Backbone,
        prompt: Prompt,
        prefix_tokens: int,
        unread_tokens: int = 0,
        cache_settings: CacheSettings | None = None,
    ) -> Completion:
        """A server is sent all `prefix_tokens` with each prompt; a local model reads only `unread_tokens` of them."""
        reply_budget = backbone.get_reply_budget(prompt)
        required_tokens = prefix_tokens + backbone.count_required_tokens(prompt)
        overflows = required_tokens > (backbone.max_window or math.inf)
        if backbone.exceeds_window(required_tokens) if backbone.is_remote else overflows:
            return Completion(status="overflow")
        if not backbone.can_read:
            if backbone.prices:
                self.add_calls(backbone, 1, required_tokens - reply_budget, 0)
            return Completion()
        input_tokens = required_tokens - reply_budget - (0 if backbone.is_remote else prefix_tokens - unread_tokens)
        output_tokens = reply_budget
        if isinstance(backbone, OpenAICompatible):
            output_tokens += backbone.predict_reasoning_tokens()
            self.server_prompt_sizes.add((backbone, input_tokens))
        self.add_calls(backbone, 1, input_tokens, output_tokens)
        cache = backbone, cache_settings
        self.max_tokens_by_cache[cache] = max(self.max_tokens_by_cache.get(cache, 0), required_tokens)
        self.has_uncertain_overflow |= overflows
        if overflows and self._assumes_overflow:
            return Completion(status="overflow")
        reply_tokens = reply_budget if prompt.cue or prompt.stop else prompt.max_tokens
        return Completion(f"{next(self._reply_numbers)}{' and' * (reply_tokens - 1)}")


class _StubContext(BaseContext):
    def __init__(self, backbone: Backbone, dispatcher: _StubDispatcher, cache_settings: CacheSettings | None) -> None:
        super().__init__(backbone)
        self._dispatcher, self._cache_settings = dispatcher, cache_settings
        self._token_count = self._read_token_count = 0

    def extend(self, text: str) -> None:
        if not self.backbone.exceeds_window(self._entry_count):
            self._token_count += self.backbone.count(text)

    @property
    def _entry_count(self) -> int:
        return min(self._token_count, self._cache_settings.capacity) if self._cache_settings else self._token_count

    def generate(self, suffixes: Sequence[Prompt]) -> list[Completion]:
        completions = []
        for suffix in suffixes:
            unread_tokens = self._token_count - self._read_token_count
            completions.append(
                self._dispatcher.make_completion(
                    self.backbone, suffix, self._entry_count, unread_tokens, self._cache_settings
                )
            )
            if completions[-1].status == "ok":
                self._read_token_count = self._token_count
        return completions

    def score_text(self, lead: str, text: str, spans: Sequence[tuple[int, int]]) -> TextScore | None:
        (completion,) = self.generate([Prompt(lead + text, max_tokens=0)])
        return TextScore(token_count=self.backbone.count(text)) if completion.status == "ok" else None


class _CountingSink:
    """Stores nothing, and passes each answer to the judge through `judge_journal`, if there is one."""

    def __init__(self, plan: Plan, judge_journal: Journal | None) -> None:
        self._plan, self._judge_journal = plan, judge_journal
        self.answer_count = self.overflow_count = 0

    def add_rows(self, rows: Sequence[Row]) -> None:
        self.answer_count += len(rows)
        self.overflow_count += sum(row.status == "overflow" for row in rows)
        if self._judge_journal:
            cases = [make_case(row, row.response) for row in rows if row.status == "ok"]
            self._plan.judge.judge(cases, self._judge_journal)

    def get_answered(self) -> set[tuple[int, str]]:
        return set()

    def load_memory(self) -> SavedMemory | None:
        return None

    def save_memory(self, saved_memory: SavedMemory | None) -> None:
        pass

    def report_progress(self, token_count: int) -> None:
        pass


def estimate_costs(plan: Plan) -> Iterator[tuple[str, ...]]:
    """Yield a row for each arm, the judge, the truncation tests and the total. Stored work is not deducted."""
    judge_dispatcher, arm_dispatchers = _StubDispatcher(), []
    for arm in plan.arms:
        arm_dispatchers.append(dispatcher := _StubDispatcher())
        calls_judge = not plan.judge.is_judged_on_commit and arm.model.can_read
        sink = _CountingSink(plan, Journal(None, judge_dispatcher) if calls_judge else None)
        _run_arm(arm, dispatcher, sink)
        if dispatcher.has_uncertain_overflow:  # a strategy may respond to an overflow with more calls, or with fewer
            _run_arm(arm, overflow_dispatcher := _StubDispatcher(assumes_overflow=True), _CountingSink(plan, None))
            dispatcher.raise_totals_to(overflow_dispatcher)
        yield arm.name, f"{sink.answer_count:,}", f"{sink.overflow_count:,}", *_format_costs([dispatcher])
    if not plan.judge.is_judged_on_commit and (plan.out / FILE_NAME).is_file():  # a run judges its whole directory
        plan.judge.judge(list_unjudged_cases(plan.out, plan.judge), Journal(None, judge_dispatcher))
    if judge_dispatcher.call_count:
        yield f"judge {plan.judge.short_name}", "", "", *_format_costs([judge_dispatcher])
    yield from _estimate_total([*arm_dispatchers, judge_dispatcher])


def estimate_judging_costs(judge: Judge, cases: Sequence[Case]) -> Iterator[tuple[str, ...]]:
    """Yield the rows of `estimate_costs` for judging `cases` alone."""
    dispatcher = _StubDispatcher()
    if not judge.is_judged_on_commit:
        judge.judge(cases, Journal(None, dispatcher))
    yield f"judge {judge.short_name}", f"{len(cases):,}", "", *_format_costs([dispatcher])
    yield from _estimate_total([dispatcher])


def _estimate_total(dispatchers: Sequence[_StubDispatcher]) -> Iterator[tuple[str, ...]]:
    test_dispatcher = _estimate_truncation_tests(dispatchers)
    if test_dispatcher.call_count:
        yield "truncation tests", "", "", *_format_costs([test_dispatcher])
    yield "total", "", "", *_format_costs([*dispatchers, test_dispatcher])


def _run_arm(arm: Arm, dispatcher: _StubDispatcher, sink: _CountingSink) -> None:
    replies = InMemoryReplyStore()
    for component in arm.get_components():
        if isinstance(component, Filler):
            component.use_journal(Journal(replies, dispatcher))
    for episode in arm.episodes:
        with arm.create_reader(Journal(replies, dispatcher)) as reader:
            EpisodeRun(episode, arm.strategy, reader, sink, loglik=False, has_prices=arm.has_prices).run()


def _estimate_truncation_tests(dispatchers: Sequence[_StubDispatcher]) -> _StubDispatcher:
    prompt_tokens_by_server: dict[OpenAICompatible, set[int]] = defaultdict(set)
    for dispatcher in dispatchers:
        for server, token_count in dispatcher.server_prompt_sizes:
            prompt_tokens_by_server[server].add(token_count)
    test_dispatcher = _StubDispatcher()
    for server, token_counts in prompt_tokens_by_server.items():
        if server.may_truncate:
            test_dispatcher.add_calls(server, *estimate_test_costs(token_counts))
    return test_dispatcher


def _format_costs(dispatchers: Sequence[_StubDispatcher]) -> tuple[str, ...]:
    totals = (
        sum(getattr(dispatcher, counter) for dispatcher in dispatchers)
        for counter in ("call_count", "input_tokens", "output_tokens")
    )
    state_sizes = (
        model.predict_bounded_bytes(settings, token_count) if settings else model.predict_state_bytes(token_count) or 0
        for dispatcher in dispatchers
        for (model, settings), token_count in dispatcher.max_tokens_by_cache.items()
    )
    peak_bytes = max(state_sizes, default=0)
    costs = [dispatcher.cost for dispatcher in dispatchers if dispatcher.cost is not None]
    return (
        *(f"{total:,}" for total in totals),
        decimal(peak_bytes) if peak_bytes else "-",
        f"{sum(costs):,.4f}" if costs else "-",
    )
