"""Loads run directories into panels. Parts are identified by key."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from memspan.plots.arms import attach_warnings, get_strategy_rank, make_arms
from memspan.plots.generation import HARDWARE_COLUMNS
from memspan.plots.metrics import decode_metric_columns
from memspan.plots.names import build_short_names
from memspan.plots.outcomes import classify_outcomes
from memspan.plots.recurrent_arms import merge_recurrent_arms
from memspan.plots.results import Panel, ReportArm, Results, Source, get_model_family
from memspan.plots.sampling import sample_answers
from memspan.plots.seed_groups import get_seed_models, pool_seed_groups
from memspan.store import Part, RunReader, RunWarning
from memspan.store.merged_rows import unify_parts
from memspan.store.row_filter import RowFilter, open_runs
from memspan.store.schema import ROLES, STATUSES
from memspan.store.twin_training import check_stored_twin

_NO_JUDGE = Part("judge", "", "none")
_INTEGER_COLUMNS = ("id", "task_id", "strategy_id", "model_id", "length", "history_tokens", "unanswerable")
_FLOAT_COLUMNS = (
    *("score", "chance", "evidence_age", "facts", "evidence_seen", "gold_loglik", "memory_bytes"),
    *("seconds", "read_tokens", "write_seconds", "write_tokens", "prompt_tokens", "dropped"),
    *(
        "memory_budget",
        "working_bytes",
        "state_bytes",
        "cost_usd",
        "write_cost_usd",
        "cost_version",
        "mention_age",
        "loop_collapsed",
    ),
)
# In these, null becomes "".
_CATEGORY_COLUMNS = ("question_type", "status", "finish_reason", "sampling", "evidence_loss", *HARDWARE_COLUMNS)
_TEXT_COLUMNS = ("stream", "episode", "question_id", *_CATEGORY_COLUMNS)
_ARM_COLUMNS = ("strategy", "model", "memory_budget")
_FETCH_ROW_COUNT = 50_000

type _ArmWarnings = dict[tuple[Part, ...], dict[str, RunWarning]]  # by task, strategy and model, then by code


class _CategoryEncoder(dict):
    """Maps each new value to the next integer code, so that large frames store no strings."""

    def __missing__(self, value: object) -> int:
        self[value] = len(self)
        return self[value]


def load_results(
    directories: Sequence[Path],
    judge: str | None,
    requested_length: int | None = None,
    row_filter: RowFilter | None = None,
) -> Results:
    # Keep the readers open until the end, so that a run in progress is read from a single snapshot.
    with open_runs(directories, judge, row_filter) as readers:
        sources = [
            Source(str(reader.directory), reader.judge, reader.get_parts(), reader.get_invocations())
            for reader in readers
        ]
        rows, parts, arm_warnings = _read_all_rows(readers)
        total_row_count = len(rows)
        if len(directories) > 1:
            rows_by_status = rows.sort_values("status", kind="stable")
            rows = rows_by_status.drop_duplicates(["judge", *_ARM_COLUMNS, "question"]).sort_index()
        duplicate_count = total_row_count - len(rows)
        rows, merged_models = merge_recurrent_arms(rows, parts)
        parts = pool_seed_groups(rows, parts)
        panels = _build_panels(rows, parts, arm_warnings, requested_length)
        sampled_answers = sample_answers(panels, readers)
    return Results(sources, panels, sampled_answers, duplicate_count, merged_models, row_filter or RowFilter())


def _read_all_rows(readers: Sequence[RunReader]) -> tuple[pd.DataFrame, list[Part], _ArmWarnings]:
    """Return the rows, the parts that their task, strategy, model and judge columns index, and the stored warnings."""
    part_encoder, text_encoders = _CategoryEncoder(), {name: _CategoryEncoder() for name in _TEXT_COLUMNS}
    text_encoders["status"].update({status: index for index, status in enumerate(STATUSES)})
    frames = []
    arm_warnings: _ArmWarnings = {}
    for source_index, (reader, parts_by_id) in enumerate(zip(readers, unify_parts(readers), strict=True)):
        frame = _read_rows(reader, text_encoders)
        part_indices = {part_id: part_encoder[part] for part_id, part in parts_by_id.items()}
        for role in ROLES:
            frame[role] = frame.pop(f"{role}_id").map(part_indices).astype(int)
        parts = list(part_encoder)
        for arm_ids, warning in reader.get_warnings():
            part_ids = arm_ids.task, arm_ids.strategy, arm_ids.model
            arm_parts = tuple(parts[part_indices[part_id]] for part_id in part_ids)
            arm_warnings.setdefault(arm_parts, {})[warning.code] = warning
        judge = part_encoder[parts_by_id.get(reader.judge_id, _NO_JUDGE)]
        frames.append(frame.assign(source=source_index, judge=judge))
    rows = pd.concat(frames, ignore_index=True)
    rows["question"] = rows.groupby(["task", "episode", "length", "question_id"], sort=False).ngroup()
    for name in _CATEGORY_COLUMNS:
        rows[name] = pd.Categorical.from_codes(rows[name], pd.Index(list(text_encoders[name]), dtype=str))
    rows["memory_budget"] = rows["memory_budget"].fillna(0).astype(np.int64)
    rows["cost_version"] = rows["cost_version"].fillna(1).astype(np.int8)
    rows["unanswerable"] = rows["unanswerable"].astype(bool)
    rows["absent"] = rows["unanswerable"] & (rows["question_type"] == "absent")
    rows["gold_loglik"] = rows["gold_loglik"].where(np.isfinite(rows["gold_loglik"]))
    rows["overflow"] = rows["status"] == "overflow"
    # A collapsed loop writes little that a memory could forget or confuse, so its answers do not measure the memory.
    rows["loop_collapsed"] = (rows["loop_collapsed"] == 1) & rows["status"].isin(["ok", "unjudged"])
    for column in ("score", "gold_loglik"):
        rows[column] = rows[column].mask(rows["loop_collapsed"])
    # Treat evidence as missing on overflow, like accuracy, so that the curve ends instead of falling to zero.
    rows["evidence_seen"] = rows["evidence_seen"].mask(rows["overflow"] | rows["loop_collapsed"])
    return rows, list(part_encoder), arm_warnings


def _read_rows(reader: RunReader, text_encoders: dict[str, _CategoryEncoder]) -> pd.DataFrame:
    dtypes: dict[str, type] = dict.fromkeys((*_INTEGER_COLUMNS, *_TEXT_COLUMNS), np.int64) | dict.fromkeys(
        _FLOAT_COLUMNS, np.float64
    )
    dtypes |= {"metrics": np.object_}
    chunks: dict[str, list[np.ndarray]] = {name: [np.empty(0, dtype)] for name, dtype in dtypes.items()}
    cursor = reader.select_columns(list(dtypes))
    while records := cursor.fetchmany(_FETCH_ROW_COUNT):
        for name, values in zip(dtypes, np.array(records, dtype=object).T, strict=True):
            if name in text_encoders:
                codes, unique_texts = pd.factorize(values)  # the code of null is -1
                texts = [*unique_texts, ""] if codes.min() < 0 else unique_texts
                values = np.array([text_encoders[name][text] for text in texts])[codes]
            chunks[name].append(values.astype(dtypes[name]))
    frame = pd.DataFrame({name: np.concatenate(arrays) for name, arrays in chunks.items()})
    metric_columns = decode_metric_columns(frame.pop("metrics"))
    return frame.join(metric_columns) if len(metric_columns) else frame


def _assign_arms(rows: pd.DataFrame, parts: list[Part]) -> list[ReportArm]:
    """Replace `_ARM_COLUMNS` of `rows` by `arm`, an index into the returned list."""
    groups = rows.groupby(list(_ARM_COLUMNS))
    arm_keys = groups.size().index.to_frame(index=False)
    arm_keys["rank"] = [get_strategy_rank(parts[strategy]) for strategy in arm_keys["strategy"]]
    arm_keys = arm_keys.sort_values(["model", "rank", "strategy", "memory_budget"])
    rows["arm"] = np.argsort(arm_keys.index)[groups.ngroup()]
    for column in _ARM_COLUMNS:
        del rows[column]
    budgets_by_pair = arm_keys.groupby(["strategy", "model"], sort=False)["memory_budget"]
    return make_arms(
        {(parts[strategy], parts[model]): budgets.tolist() for (strategy, model), budgets in budgets_by_pair}
    )


def _get_warnings(task: Part, arm: ReportArm, arm_warnings: _ArmWarnings) -> list[RunWarning]:
    warnings: dict[str, RunWarning] = {}
    for model in get_seed_models(arm.model):
        if twin_warning := check_stored_twin(task, model):
            warnings[twin_warning.code] = twin_warning
        warnings |= arm_warnings.get((task, arm.strategy, model), {})
    return list(warnings.values())


def _build_panels(
    rows: pd.DataFrame, parts: list[Part], arm_warnings: _ArmWarnings, requested_length: int | None
) -> list[Panel]:
    arms = _assign_arms(rows, parts)
    families = list(dict.fromkeys(get_model_family(arm.model) for arm in arms))
    rows["family"] = np.array([families.index(get_model_family(arm.model)) for arm in arms], int)[rows["arm"]]
    task_names = build_short_names([parts[index] for index in sorted(rows["task"].unique())])
    judge_names = build_short_names([parts[index] for index in sorted(rows["judge"].unique())])
    judge_counts = rows.groupby("task")["judge"].nunique()
    panels = []
    for (task, judge, family), panel_rows in rows.groupby(["task", "judge", "family"]):
        name, judge_name = task_names[parts[task].key], judge_names[parts[judge].key]
        if judge_counts[task] > 1:
            name += f" (judge {judge_name})"
        panel_rows = panel_rows.drop(columns=["task", "judge", "family", "episode", "question_id"])
        for column in ("stream", "question"):
            panel_rows[column] = pd.factorize(panel_rows[column])[0]
        panel_arms = {}
        for index in sorted(panel_rows["arm"].unique()):
            panel_arms[int(index)] = attach_warnings(arms[index], _get_warnings(parts[task], arms[index], arm_warnings))
        panel = Panel(parts[task], name, families[family], judge_name, panel_arms, panel_rows, requested_length)
        panel_rows["outcome"] = classify_outcomes(panel)
        panels.append(panel)
    return panels
