"""Warnings about the validity of a report's results."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import pandas as pd

from memspan.plots import formatting
from memspan.plots.generation import collect_generation_settings, format_setting_values
from memspan.plots.measures import select_answered_rows
from memspan.plots.metrics import METRIC_PREFIX, list_metrics
from memspan.plots.results import Panel, ReportArm, Results, get_part_kind
from memspan.plots.seed_groups import get_seed_models
from memspan.plots.summary_recall import measure_summary_recall
from memspan.store.schema import remove_label_number

_MIN_STREAM_COUNT = 10
_GREEDY_MODEL_KINDS = ("hf", "rwkv", "twin", "vllm")  # memspan itself decodes their answers, at temperature 0


@dataclass(frozen=True)
class ReportWarning:
    """`code` identifies the check. A "critical" `severity` invalidates results; a "warning" limits their use."""

    code: str
    message: str
    severity: Literal["warning", "critical"] = "warning"


def get_critical_warnings(arms: Iterable[ReportArm]) -> list[ReportWarning]:
    """Return the distinct reasons why any of `arms` is invalid."""
    warnings = []
    for arm in arms:
        messages = {"invalid_model": arm.model.detail.get("warning")}
        messages |= {warning.code: warning.message for warning in arm.warnings if warning.severity == "invalid"}
        warnings += [
            ReportWarning(code, f"{arm.model_name}: {str(message).rstrip('.')}.", "critical")
            for code, message in messages.items()
            if message
        ]
    return list(dict.fromkeys(warnings))


def collect_warnings(results: Results) -> list[ReportWarning]:
    """Return the distinct warnings for `results`, critical ones first."""
    warnings = get_critical_warnings(arm for panel in results.panels for arm in panel.arms.values())
    warnings += _check_directories(results)
    for panel in results.panels:
        warnings += [ReportWarning("task_note", f"{panel.task_name}: {note}") for note in _list_task_notes(panel)]
        panel_warnings = (
            *_check_coverage(panel),
            *_check_unjudged_answers(panel),
            *_check_arms(panel),
            *_check_summaries(panel),
            *_check_costs(panel),
            *_check_generation_settings(panel),
            *_check_stream_counts(panel),
        )
        warnings += [replace(warning, message=f"{panel.title}: {warning.message}") for warning in panel_warnings]
    return list(dict.fromkeys(warnings))


def _list_task_notes(panel: Panel) -> list[str]:
    """A note in the task's `metric_notes` applies only while `panel` lacks one of that note's metrics."""
    metric_notes = panel.task.detail.get("metric_notes") or {}
    metric_names = {metric.name for metric in list_metrics(panel)} if metric_notes else set()
    return [
        note
        for note in panel.task.detail.get("notes") or ()
        if note not in metric_notes or not metric_names.issuperset(metric_notes[note])
    ]


def _check_directories(results: Results) -> Iterator[ReportWarning]:
    if not results.panels:
        yield ReportWarning("no_answers", "There are no answers yet.")
    if results.duplicate_count:
        yield ReportWarning(
            "duplicate_answers", f"{results.duplicate_count:,} answers are in more than one directory, and count once."
        )
    for model in results.merged_models:
        yield ReportWarning(
            "equivalent_arms", f"full and recurrent are one memory on {model.label}, and count once, as recurrent."
        )
    if len({panel.judge_name for panel in results.panels if panel.has_reader}) > 1:
        yield ReportWarning(
            "multiple_judges", "The directories were scored by different judges, whose scores are not pooled or paired."
        )
    arms = [arm for panel in results.panels for arm in panel.arms.values()]
    parts = {panel.task for panel in results.panels} | {part for arm in arms for part in (arm.strategy, arm.model)}
    version_counts = Counter((part.role, remove_label_number(part.label)) for part in parts)
    for (role, spec), version_count in sorted(version_counts.items()):
        if version_count > 1:
            excluded_operations = "pooled or paired" if role == "task" else "pooled"
            yield ReportWarning(
                "multiple_versions",
                f"The {role} {spec} has {version_count} versions (settings, seeds or data), "
                f"which are not {excluded_operations}.",
            )


def _check_coverage(panel: Panel) -> Iterator[ReportWarning]:
    if panel.has_unshared_questions:
        yield ReportWarning(
            "unshared_questions",
            "the arms were asked different questions, so compare them on the shared ones."
            if len(panel.shared_rows)
            else "no question was asked of every arm, so compare them only by their paired differences.",
        )
    if (is_collapsed := panel.all_rows["loop_collapsed"]).any():
        yield ReportWarning(
            "collapsed_loops",
            "these answers come from loops that collapsed into repeated or empty thoughts, and are left out of the "
            f"accuracy: {_format_arm_counts(panel, is_collapsed)}.",
        )
    if error_count := (panel.all_rows["status"] == "error").sum():
        yield ReportWarning(
            "error_answers",
            f"{error_count:,} of {len(panel.all_rows):,} answers are errors. They lower coverage, not the score.",
        )


def _check_unjudged_answers(panel: Panel) -> Iterator[ReportWarning]:
    rows = panel.all_rows
    is_unjudged = rows["status"] == "unjudged"
    if not panel.has_reader or not is_unjudged.any():
        return
    is_preference = is_unjudged & (rows["question_type"] == "single-session-preference") & ~rows["unanswerable"]
    is_preference &= panel.judge_name == "match"
    # An answer with metrics was read by its rule, so it is not unjudged for being cut.
    has_metrics = rows.filter(like=METRIC_PREFIX).notna().any(axis=1)
    is_cut = is_unjudged & ~is_preference & ~has_metrics & (rows["finish_reason"] == "length")
    needs_model = has_metrics & (panel.judge_name == "match" and bool(panel.task.detail.get("metric_notes")))
    is_declined = is_unjudged & ~is_preference & ~is_cut & ~needs_model
    yield ReportWarning(
        "unjudged_answers",
        f"{is_unjudged.sum():,} of {len(rows):,} answers are unjudged, and left out of the accuracy.",
    )
    if is_preference.any():
        yield ReportWarning("unjudged_preferences", "match cannot score preference questions; a model as judge can.")
    if is_cut.any():
        yield ReportWarning(
            "cut_replies",
            f"replies were cut at the reply limit and have no score: {_format_arm_counts(panel, is_cut)}. "
            "Leaving them out can inflate an arm's accuracy.",
        )
    if is_declined.any():
        cause = (
            "match gives no verdict where a reply has no clear answer, and a model as judge may"
            if panel.judge_name == "match"
            else "the reply has no answer, or the judge failed, gave no clear verdict or has not run yet"
        )
        yield ReportWarning("missing_verdicts", f"{cause}: {_format_arm_counts(panel, is_declined)}.")


def _format_arm_counts(panel: Panel, mask: pd.Series) -> str:
    counts = mask.groupby(panel.all_rows["arm"]).agg(["sum", "size"])
    return ", ".join(
        f"{selected_count:,} of {question_count:,} in {panel.arms[arm_index].name}"
        for arm_index, selected_count, question_count in counts.itertuples()
        if selected_count
    )


def _check_generation_settings(panel: Panel) -> Iterator[ReportWarning]:
    for arm_index, settings in collect_generation_settings(panel).items():
        arm, temperatures = panel.arms[arm_index], settings.sampling.get("temperature", [])
        if any(temperatures):
            yield ReportWarning(
                "sampled_replies",
                f"{arm.name} was sampled at temperature={format_setting_values(temperatures)}, "
                "so its scores can vary between runs.",
            )
        if (
            settings.unrecorded_count
            and not panel.measures_loss
            and get_part_kind(arm.model) not in _GREEDY_MODEL_KINDS
        ):
            yield ReportWarning(
                "unknown_temperature", f"replies of {arm.model_name} have no recorded temperature, so it may not be 0."
            )
        for name, values in settings.hardware.items():
            # Devices that differ only in their index, as cuda:0 and cuda:1, are of one type.
            if len({re.sub(r":\d+$", "", value) for value in values}) > 1:
                yield ReportWarning(
                    "mixed_hardware",
                    f"{arm.name} mixes replies with {name}={format_setting_values(values)}, "
                    "which can differ in their numerical results and speed.",
                )


def _check_arms(panel: Panel) -> Iterator[ReportWarning]:
    has_dropped_items = (panel.all_rows["dropped"] > 0) & ~panel.all_rows["overflow"]
    dropped_counts = has_dropped_items.groupby(panel.all_rows["arm"]).agg(["sum", "size"])
    measured_arms = set(panel.rows["arm"].unique())
    for arm_index, arm in panel.arms.items():
        affected_count, question_count = dropped_counts.loc[arm_index]
        if affected_count:
            yield ReportWarning(
                "dropped_items",
                f"in {affected_count:,} of {question_count:,} answers, {arm.name} recalled items that did not fit "
                + (
                    "its budget or the model's window, and were dropped."
                    if arm.memory_budget
                    else "the model's window and were dropped. Use smaller items or a larger window."
                ),
            )
        for warning in arm.warnings:
            if warning.severity != "invalid":
                yield ReportWarning(warning.code, f"{arm.name}: {warning.message}")
        if panel.measures_loss and not panel.get_control_arm("none", arm):
            yield ReportWarning("no_control", f"{arm.model_name} has no gain without a control; add --strategy none.")
        if arm_index not in measured_arms and not panel.has_reader:
            yield ReportWarning(
                "unobservable_evidence",
                f"{arm.name} is not shown: without a reader, nothing says whether it kept the evidence.",
            )


def _check_summaries(panel: Panel) -> Iterator[ReportWarning]:
    for arm in panel.arms.values():
        if (recall := measure_summary_recall(panel, arm)) and not recall.exceeds_baseline:
            yield ReportWarning(
                "ineffective_summary",
                f"the summary of {arm.name} adds nothing over its verbatim text. On {recall.answer_count:,} questions "
                f"about older text it scores {formatting.format_percent(recall.accuracy)}, "
                f"against {formatting.format_percent(recall.baseline)} for {recall.baseline_name}.",
            )


def _check_costs(panel: Panel) -> Iterator[ReportWarning]:
    if panel.rows.empty:
        return
    if panel.requested_length not in (None, panel.reference_length):
        yield ReportWarning(
            "missing_length",
            f"no answer has the length {formatting.format_size(panel.requested_length)}, so the arms are compared "
            f"at {formatting.format_length(panel.reference_length, panel.unit)}.",
        )
    rows = select_answered_rows(panel.rows, ["arm", "cost_version"])
    outdated_arms = rows["arm"][rows["cost_version"] < rows["cost_version"].max()].unique()
    if len(outdated_arms):
        yield ReportWarning(
            "mixed_cost_versions",
            f"some costs of {', '.join(panel.arms[arm].name for arm in sorted(outdated_arms))} follow older "
            "definitions, without working bytes. Versions are not pooled: each mean uses the newest that it has.",
        )


def _check_stream_counts(panel: Panel) -> Iterator[ReportWarning]:
    stream_counts = panel.all_rows.groupby("length")["stream"].nunique()
    if stream_counts.nunique() > 1:
        yield ReportWarning(
            "uneven_streams",
            f"some lengths have {stream_counts.max():,} streams, and others as few as {stream_counts.min():,}.",
        )
    for arm_index, seed_counts in panel.all_rows.groupby(["arm", "length"])["seed"].nunique().groupby("arm"):
        arm = panel.arms[arm_index]
        if seed_counts.min() < len(get_seed_models(arm.model)):
            yield ReportWarning(
                "uneven_seeds", f"at some lengths, {arm.name} has answers from only {seed_counts.min()} of its seeds."
            )
    stream_count = panel.all_rows["stream"].nunique()
    if stream_count < _MIN_STREAM_COUNT:
        count_text = f"{stream_count} streams" if stream_count > 1 else "one stream"
        yield ReportWarning("few_streams", f"only {count_text}, so intervals are wide and differences hard to show.")
