from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from memspan.backbones.base import Backbone, Completion
from memspan.episodes import Gold
from memspan.inference.journal import Journal, ReplyStore
from memspan.inference.scheduler import BatchScheduler
from memspan.judges.entailment import check_entailment_model
from memspan.specs import Builder, Component, option
from memspan.store import Verdict


@dataclass(frozen=True)
class Case:
    question: str
    gold: Gold
    response: str


@dataclass(frozen=True)
class Graders:
    """The models that a rule may call, through `journal`. Each is None unless the run's judge names it."""

    journal: Journal
    judge: Backbone | None
    entailment: Backbone | None


class Rule(Component):
    """Scores a response. `Gold.rule` is the spec of the rule that applies to a question."""

    part_role: ClassVar[str] = "rule"
    is_model_judged: ClassVar[bool] = False  # if true, a model judge replaces the score with its own verdict
    model_metrics: ClassVar[tuple[str, ...]] = ()  # the metrics that only `grade_cases` can give
    model_metrics_note: ClassVar[str] = ""  # tells the user which model they need

    def score_case(self, case: Case) -> Verdict:
        """Return a score in [0, 1], or None if the rule cannot decide, and any named metrics."""
        raise NotImplementedError

    def grade_cases(self, cases: Sequence[Case], graders: Graders) -> list[Verdict]:
        """Override this for metrics that need a model. Omit them if `graders` lacks that model."""
        return list(map(self.score_case, cases))


class Judge(Component):
    part_role: ClassVar[str] = "judge"

    @property
    def is_judged_on_commit(self) -> bool:
        """Whether each answer is judged when it is committed."""
        return False

    def judge(self, cases: Sequence[Case], journal: Journal) -> list[Verdict]:
        raise NotImplementedError

    def get_rule(self, spec: str) -> Rule:
        """Return the rule that `spec` names, building it on first use. Raise InputError if it is unknown."""
        if spec not in self._rule_by_spec:
            self._rule_by_spec[spec] = Builder().build_and_prepare("rule", spec)
        return self._rule_by_spec[spec]

    @cached_property
    def _rule_by_spec(self) -> dict[str, Rule]:
        return {}


class EntailmentJudge(Judge):
    """A judge that gives its models to the rules."""

    entailment: Backbone | None = option(None, "the model that checks citations: nli:NAME, or any other", names="model")

    def prepare(self) -> None:
        check_entailment_model(self.entailment)

    def apply_rules(self, cases: Sequence[Case], journal: Journal, model: Backbone | None = None) -> list[Verdict]:
        graders, indices_by_rule = Graders(journal, model, self.entailment or model), defaultdict(list)
        for index, case in enumerate(cases):
            indices_by_rule[case.gold.rule].append(index)
        verdicts: dict[int, Verdict] = {}
        for spec, indices in indices_by_rule.items():
            rule_verdicts = self.get_rule(spec).grade_cases([cases[index] for index in indices], graders)
            verdicts |= zip(indices, rule_verdicts, strict=True)
        return [verdicts[index] for index in range(len(cases))]


def describe_failure(reply: Completion) -> str:
    """Return the error for a judge's reply that gives no verdict."""
    if reply.status == "ok":
        return f"the judge's reply is not in the requested format: {reply.text[-200:]!r}"
    return f"the judge failed: {reply.error or 'the prompt overflows its window'}"


@dataclass
class JudgeRunner:
    """A remote judge sends up to `worker_count` concurrent requests. Its tokens count against `token_budget`."""

    judge: Judge
    worker_count: int
    token_budget: int | None = None
    tokens_used: float = 0.0

    def judge_cases(self, cases: Sequence[Case], reply_store: ReplyStore | None) -> list[Verdict]:
        scheduler, verdicts = BatchScheduler(self.worker_count, self.token_budget), list[Verdict]()
        scheduler.tokens_used = self.tokens_used
        scheduler.run([lambda: verdicts.extend(self.judge.judge(cases, Journal(reply_store, scheduler)))])
        self.tokens_used = scheduler.tokens_used
        return verdicts


def build_judge(spec: str) -> Judge:
    return Builder().build_and_prepare("judge", spec)
