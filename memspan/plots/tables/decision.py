"""The decision table: each memory's score and costs at one length, and whether it differs from the best."""

import pandas as pd

from memspan.plots import formatting
from memspan.plots.measures import compute_mean_costs, estimate_by_group
from memspan.plots.pairs import NOT_SHOWN, TOO_FEW_STREAMS
from memspan.plots.ranking import Ranking
from memspan.plots.results import Panel
from memspan.plots.tables.table import Section, format_lengths
from memspan.store.schema import COST_VERSION

DEFAULT_QUESTION_COUNT = 100
NOT_TOLD_APART = "not told apart"
_VERDICT_TEXTS = {NOT_SHOWN: NOT_TOLD_APART, TOO_FEW_STREAMS: NOT_TOLD_APART}
_COST_COLUMNS = ["working_bytes", "memory_bytes", "write_tokens", "read_tokens", "write_cost_usd", "cost_usd"]
_COUNT_COLUMNS = ["answered", "asked", "overflowed", "streams", "seeds"]


def format_decision_note(question_count: int) -> str:
    return (
        "Best first, on the questions that every arm was asked at the length named. An overflow counts as wrong, and "
        "a memory with several budgets is shown at its best. Brackets: 95% intervals over streams. "
        f"{NOT_TOLD_APART.capitalize()}: not significantly worse than the best in a paired test with Holm's "
        "correction, which is no evidence of equality. "
        f"{TOO_FEW_STREAMS.capitalize()}: not told apart, and no difference could be. "
        "Working: the bytes of the model's state while it answers. "
        f"Tokens and cost: writing one history, and answering {format_question_count(question_count)} about it."
    )


def build_decision_section(panel: Panel, ranking: Ranking, question_count: int) -> Section | None:
    if panel.rows.empty:
        return None
    entries = _list_entries(panel, ranking)
    costs = compute_mean_costs(panel.comparable_reference_rows, ["arm"]).set_index("arm")
    # In an older version `read_tokens` is a share of a batch, which cannot be multiplied.
    costs["read_tokens"] = costs["read_tokens"].where(costs["cost_version"] == COST_VERSION)
    entries = entries.join(costs[_COST_COLUMNS], on="arm").assign(
        questions=question_count,
        total_tokens=lambda frame: frame["write_tokens"] + question_count * frame["read_tokens"],
        total_cost_usd=lambda frame: frame["write_cost_usd"] + question_count * frame["cost_usd"],
    )
    text_columns = {
        "arm": entries["arm"],
        "length": format_lengths(panel, entries),
        panel.metric_name: list(map(_format_score, entries.to_dict("records"))),
        "verdict": entries["verdict"].mask(entries["too_few_streams"], TOO_FEW_STREAMS),
    }
    for heading, column, format_value in (
        ("working", "working_bytes", formatting.format_bytes),
        ("tokens", "total_tokens", formatting.format_number),
        ("cost", "total_cost_usd", formatting.format_usd),
    ):
        if entries[column].notna().any():
            text_columns[heading] = entries[column].map(format_value)
    return Section(panel, entries.rename(columns={"value": panel.metric_name}), pd.DataFrame(text_columns))


def _list_entries(panel: Panel, ranking: Ranking) -> pd.DataFrame:
    """Return the ranked memories, then the oracles, then the memories without a question at this length."""
    rows = ranking.scored_rows
    is_oracle = rows["arm"].isin([index for index, arm in panel.arms.items() if arm.kind == "oracle"])
    oracles = estimate_by_group(rows[is_oracle], ["arm"]).sort_values("value", ascending=False, kind="stable")
    missing_arms = pd.DataFrame({"arm": list(panel.arms), "verdict": "not scored"})
    frames = [ranking.rank_overall(), oracles.assign(verdict="control"), missing_arms]
    entries = pd.concat([frame for frame in frames if len(frame)], ignore_index=True)
    entries = entries[~entries["arm"].map(lambda index: panel.arms[index].memory_index).duplicated()]
    entries = entries.fillna(dict.fromkeys(_COUNT_COLUMNS, 0)).astype(dict.fromkeys(_COUNT_COLUMNS, int))
    has_score = entries["answered"] > entries["overflowed"]
    return (
        entries.drop(columns=["competes", "max_working_bytes"], errors="ignore")
        .assign(
            length=panel.reference_length,
            unit=panel.unit,
            too_few_streams=entries["verdict"] == TOO_FEW_STREAMS,
            verdict=entries["verdict"].replace(_VERDICT_TEXTS),
            **{name: entries[name].where(has_score) for name in ("value", "low", "high")},
        )
        .reset_index(drop=True)
    )


def _format_score(entry: dict) -> str:
    if entry["answered"] <= entry["overflowed"]:
        return "overflow" if entry["overflowed"] else "not scored"
    notes = [f"{entry['overflowed']:,} of {entry['asked']:,} overflow"] if entry["overflowed"] else []
    notes += [f"{entry['answered']:,} of {entry['asked']:,} scored"] if entry["answered"] < entry["asked"] else []
    interval = formatting.format_percent_interval(entry["value"], entry["low"], entry["high"])
    return f"{interval} ({', '.join(notes)})" if notes else interval


def format_question_count(question_count: int) -> str:
    return f"{question_count:,} question{'' if question_count == 1 else 's'}"
