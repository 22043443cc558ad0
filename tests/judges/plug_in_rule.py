"""A plug-in task with its own scoring rule and named metrics."""

from collections import Counter
from dataclasses import dataclass

from memspan import Ask, Checkpoint, Episode, Gold, Question, Selection, Session, Task, Turn, option
from memspan.judges.base import Rule
from memspan.store import Verdict

GOLD_TEXTS = ("red kite", "red box kite with ribbons", "green drone")


class TokenF1(Rule):
    threshold: float = option(0.5, "the minimum F1 of a correct response")

    def score_case(self, case):
        actual_tokens, expected_tokens = Counter(case.response.split()), Counter(case.gold.text.split())
        overlap_count = (actual_tokens & expected_tokens).total()
        f1_score = 2 * overlap_count / (actual_tokens.total() + expected_tokens.total())
        metrics = {"f1": f1_score, "recall": overlap_count / expected_tokens.total()}
        return Verdict(float(f1_score >= self.threshold), metrics=metrics)


class ModelJudgedTokenF1(TokenF1):
    is_model_judged = True


@dataclass(frozen=True)
class PurchaseEpisode(Episode):
    rule: str

    def events(self):
        yield Session("s0", None, tuple(Turn("user", f"I bought a {text}.") for text in GOLD_TEXTS))
        asks = tuple(
            Ask(f"q{index}", Question(f"What was purchase {index}?"), Gold(text, "purchase", self.rule))
            for index, text in enumerate(GOLD_TEXTS)
        )
        yield Checkpoint(0, self.tokens, asks)


class PurchaseTask(Task):
    rule: str = option(f"{__name__}:TokenF1", "the spec of the scoring rule")

    def select(self, scope):
        return Selection([PurchaseEpisode("purchases", "purchases", 30, self.rule)])
