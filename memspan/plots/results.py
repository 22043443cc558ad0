"""The input of a report: panels of comparable arms, and their answers."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from memspan.store import Part, RunWarning
from memspan.store.row_filter import RowFilter

CONTROLS = ("none", "oracle")
NO_READER = "no reader"
_MIN_DEFAULT_MODEL_MEMORY_COUNT = 5
NO_ARM = -1  # the arm index of a table row that describes no arm
# The columns that identify a row of exported data, each with the getter of its value.
LABEL_COLUMNS: dict[str, Callable[[Panel, ReportArm | None], str | float]] = {
    "task": lambda panel, _: panel.task_name,
    "judge": lambda panel, _: panel.judge_name,
    "arm": lambda _, arm: arm.full_name if arm else "",
    "strategy": lambda _, arm: arm.strategy.label if arm else "",
    "model": lambda _, arm: arm.model.label if arm else "",
    "memory_budget": lambda _, arm: arm.memory_budget if arm and arm.memory_budget else math.nan,
    "task_spec": lambda panel, _: panel.task.label,
}


def get_part_kind(part: Part) -> str:
    return part.detail.get("kind") or part.label.partition(",")[0].partition(":")[0].partition(" ")[0]


def get_model_family(model: Part) -> str:
    return NO_READER if get_part_kind(model) == "none" else model.detail.get("family") or "pretrained"


@dataclass(frozen=True, eq=False)
class ReportArm:
    """A memory (a strategy on a model) at one budget. Its names and style are constant across the report."""

    index: int
    strategy: Part
    model: Part
    memory_budget: int  # in bytes; 0 if unbounded
    memory_index: int  # equal for arms that differ only in `memory_budget`
    memory_name: str  # `name` without the budget
    name: str
    model_name: str
    full_name: str  # includes the model name even if the panel's title does too
    style_index: int  # selects the colour and marker, which the budgets of one memory share
    warnings: tuple[RunWarning, ...] = ()  # those of this arm on its panel's task

    @property
    def kind(self) -> str:
        return get_part_kind(self.strategy)


@dataclass(frozen=True, eq=False)
class Panel:
    """One task under one judge, answered by one family of models. Nothing is pooled or paired across panels.

    `all_rows` has a row per answer. `arm`, `stream`, `question` and `seed` are integer codes. Equal `question` codes
    identify the same question at the same checkpoint, and equal `seed` codes the same trained model.
    """

    task: Part
    task_name: str
    family: str
    judge_name: str
    arms: dict[int, ReportArm]
    all_rows: pd.DataFrame
    requested_length: int | None = None  # the report's `at` argument

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The answers that count as recall, with the metric `metric_name` as `value`."""
        return self._recall_rows.assign(value=self._recall_rows["score"]) if self.has_reader else self.evidence_rows

    @cached_property
    def evidence_rows(self) -> pd.DataFrame:
        """The rows with `evidence_seen` as `value`, for the arms and questions where it is observable."""
        rows = self._recall_rows.assign(value=self._recall_rows["evidence_seen"])
        is_failed = (rows["status"].isin(["overflow", "error"]) | rows["loop_collapsed"]) & ~rows["unanswerable"]
        # In a summary, evidence is observed only if present. Those rows alone would give a biased 100%.
        is_censored = rows["value"].isna() & rows["evidence_age"].notna() & ~is_failed
        is_known = rows["value"].notna() & ~is_censored.groupby([rows["arm"], rows["length"]]).transform("any")
        is_measurable_arm = rows["arm"].isin(rows["arm"][is_known].unique()) | (not self.has_reader)
        return _filter_rows(rows, is_known | (is_failed & is_measurable_arm))

    @cached_property
    def shared_rows(self) -> pd.DataFrame:
        """The subset of `rows` whose questions every arm was asked."""
        return select_shared_questions(self.rows)

    @property
    def has_unshared_questions(self) -> bool:
        """Whether the arms were asked different questions, which makes their unpaired means incomparable."""
        return len(self.shared_rows) < len(self.rows)

    @property
    def comparable_rows(self) -> pd.DataFrame:
        """`shared_rows`, or `rows` if that is empty."""
        return self.shared_rows if len(self.shared_rows) else self.rows

    @cached_property
    def reference_length(self) -> int:
        """The length at which arms are compared: `requested_length`, if this panel has it.

        The default is the longest of the lengths that have a score and were asked of the most arms.
        """
        counts = self.rows.groupby("length").agg(scored=("value", "count"), arms=("arm", "nunique"))
        if self.requested_length is not None and self.requested_length in counts.index:
            return self.requested_length
        return int(counts.assign(scored=counts["scored"] > 0).sort_values(["scored", "arms", "length"]).index[-1])

    @cached_property
    def reference_rows(self) -> pd.DataFrame:
        """The subset of `rows` at `reference_length`."""
        return _filter_rows(self.rows, self.rows["length"] == self.reference_length)

    @cached_property
    def shared_reference_rows(self) -> pd.DataFrame:
        """The subset of `reference_rows` whose questions all of their arms were asked."""
        return select_shared_questions(self.reference_rows)

    @property
    def comparable_reference_rows(self) -> pd.DataFrame:
        """`shared_reference_rows`, or `reference_rows` if that is empty."""
        return self.shared_reference_rows if len(self.shared_reference_rows) else self.reference_rows

    @property
    def memory_budgets(self) -> list[int]:
        return sorted({arm.memory_budget for arm in self.arms.values()} - {0})

    @cached_property
    def _recall_rows(self) -> pd.DataFrame:
        # Always abstaining scores 1 on every absent-key question, so those are excluded from recall.
        return _filter_rows(self.all_rows, ~self.all_rows["absent"])

    @property
    def metric_name(self) -> str:
        return "accuracy" if self.has_reader else "evidence"

    @property
    def has_reader(self) -> bool:
        return self.family != NO_READER

    @property
    def measures_loss(self) -> bool:
        """Whether its answers are losses on plain text, so that nothing about accuracy applies."""
        return self.task.detail.get("measure") == "loss"

    @property
    def has_judge(self) -> bool:
        return self.has_reader and not self.measures_loss

    @property
    def unit(self) -> str:
        return self.task.detail.get("unit") or "tokens"

    @property
    def title(self) -> str:
        model_names = {arm.model_name for arm in self.arms.values()}
        return f"{self.task_name} · {model_names.pop() if len(model_names) == 1 and self.has_reader else self.family}"

    @cached_property
    def default_model_name(self) -> str | None:
        """The model of most memories, if there are several models. A note names it in place of each legend entry."""
        counts = Counter({arm.memory_index: arm.model_name for arm in self.arms.values()}.values())
        name, count = counts.most_common(1)[0]
        return name if count >= _MIN_DEFAULT_MODEL_MEMORY_COUNT and count < counts.total() < 2 * count else None

    @property
    def legend_group(self) -> str:
        """Equal for panels in which equal legend names denote the same memory."""
        return repr((self.default_model_name, sorted({arm.model.key for arm in self.arms.values()})))

    def get_legend_name(self, arm: ReportArm) -> str:
        return self.omit_implied_model(arm, arm.memory_name)

    def omit_implied_model(self, arm: ReportArm, text: str) -> str:
        """Return `text`, a name of `arm`, without a model that `title` or `default_model_name` names."""
        is_implied = all(
            other.model == arm.model or (arm.model_name == self.default_model_name and other.strategy != arm.strategy)
            for other in self.arms.values()
        )
        return text.replace(f" · {arm.model_name}", "", 1) if is_implied else text

    def get_control_arm(self, kind: str, arm: ReportArm) -> ReportArm | None:
        """Return the arm of `kind`, such as `none`, with the model of `arm`, and its budget or else the largest."""
        return max(
            (other for other in self.arms.values() if other.kind == kind and other.model.key == arm.model.key),
            key=lambda other: (other.memory_budget == arm.memory_budget, other.memory_budget or math.inf),
            default=None,
        )

    def add_label_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame` for export, with its column of arm indices replaced by names and specs."""
        arms = [self.arms.get(arm_index) for arm_index in frame["arm"]]
        labels = pd.DataFrame(
            {name: [get_label(self, arm) for arm in arms] for name, get_label in LABEL_COLUMNS.items()},
            index=frame.index,
        )
        # `task_spec` is long, so it follows the data, as does `memory_budget`, which is part of the arm's name.
        trailing_columns = ["memory_budget", "task_spec"]
        return pd.concat(
            [labels.drop(columns=trailing_columns), frame.drop(columns="arm"), labels[trailing_columns]], axis=1
        )


def select_shared_questions(rows: pd.DataFrame) -> pd.DataFrame:
    is_first_answer = ~rows.duplicated(["arm", "question"])  # an arm has an answer for each training seed
    return _filter_rows(rows, is_first_answer.groupby(rows["question"]).transform("sum") == rows["arm"].nunique())


def _filter_rows(rows: pd.DataFrame, mask: pd.Series) -> pd.DataFrame:
    return rows if mask.all() else rows[mask]


@dataclass(frozen=True)
class Source:
    """A run directory, and the metadata needed to reproduce it."""

    directory: str
    judge: str | None
    parts: list[Part]
    invocations: list[dict[str, Any]]


@dataclass(frozen=True)
class Results:
    sources: list[Source]
    panels: list[Panel]
    sampled_answers: list[dict[str, Any]]  # full records for the answer browser, in descending priority
    duplicate_count: int  # answers present in more than one directory, and counted once
    merged_models: list[Part]  # recurrent models whose `full` answers count as `recurrent`
    row_filter: RowFilter
