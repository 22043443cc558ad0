"""Samples the answers for the page's answer browser, and loads their text."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from memspan.plots import formatting
from memspan.plots.results import Panel
from memspan.plots.seed_groups import SeedGroup, format_seed_name
from memspan.store import RunReader

MAX_ANSWERS = 10_000
_MAX_TEXT_LENGTH = 4_000
_OMISSION_PATTERN = re.compile(r" \[[\d,]+ more characters\] ")
_ANSWER_COLUMNS = (
    *("episode", "question_id", "question_type", "question", "gold", "response", "score", "judge_reply"),
    *("error", "recalled", "notes", "evidence_age", "history_tokens", "raw_reply", "finish_reason"),
)


def sample_answers(panels: Sequence[Panel], readers: Sequence[RunReader]) -> list[dict[str, Any]]:
    """Sample round-robin over the browser's filter strata, so that every prefix includes rare outcomes."""
    if not panels:
        return []
    columns = ["source", "id", "arm", "length", "outcome", "question_type", "seed"]
    rows = pd.concat([panel.all_rows[columns].assign(panel=panel_index) for panel_index, panel in enumerate(panels)])
    rows = rows.sample(frac=1, random_state=0, ignore_index=True)
    rank_in_stratum = rows.groupby(["panel", *columns[2:]], observed=True, sort=False).cumcount()
    sampled_rows = rows.loc[rank_in_stratum.sort_values(kind="stable").index[:MAX_ANSWERS]]
    stored_values = {
        (source_index, row_id): values
        for source_index, reader in enumerate(readers)
        for row_id, *values in reader.select_columns(
            ["id", *_ANSWER_COLUMNS], sampled_rows["id"][sampled_rows["source"] == source_index].tolist()
        )
    }
    answers = []
    for source_index, row_id, arm_index, length, outcome, _, seed, panel_index in sampled_rows.itertuples(index=False):
        panel = panels[panel_index]
        answer = {
            "task": panel.task_name,
            "arm": panel.arms[arm_index].full_name,
            "length": length,
            "length_name": formatting.format_length(length, panel.unit),
            "outcome": outcome,
        }
        if isinstance(model := panel.arms[arm_index].model, SeedGroup):
            answer["arm"] += f", {format_seed_name(model.members[seed])}"
        answer_values = dict(zip(_ANSWER_COLUMNS, stored_values[source_index, row_id], strict=True))
        if (answer_values["raw_reply"] or "").strip() in ("", answer_values["response"].strip()):
            del answer_values["raw_reply"]
        for name, value in answer_values.items():
            if value is not None:
                answer[name] = _shorten_text(value) if isinstance(value, str) else value
        answers.append(answer)
    return answers


def _shorten_text(text: str) -> str:
    """Text that the run already shortened is unchanged, so that its count of omitted characters stays correct."""
    if len(text) <= _MAX_TEXT_LENGTH or _OMISSION_PATTERN.search(text):
        return text
    half_length = _MAX_TEXT_LENGTH // 2
    return f"{text[:half_length]} [{len(text) - _MAX_TEXT_LENGTH:,} more characters] {text[-half_length:]}"
