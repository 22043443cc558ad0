"""The best memory at each memory budget, and the paired test of each other memory against it."""

import pandas as pd

from memspan.plots import formatting
from memspan.plots.pairs import TOO_FEW_STREAMS
from memspan.plots.ranking import BEST, OVER_BUDGET, WORSE
from memspan.plots.results import NO_ARM, Panel
from memspan.plots.tables.breakdowns import pivot_cells
from memspan.plots.tables.table import Section, format_cells, format_lengths

_RULES_NOTE = (
    "Every arm but the oracle competes at each budget that its working bytes fit, and a memory is represented by its "
    "best such arm. An overflow counts as wrong here. Brackets: 95% intervals over streams. Tests are paired, with "
    "Holm's correction over all pairs of arms that compete at one budget."
)
BEST_NOTE = f"{_RULES_NOTE} Not told apart: not significantly worse than the best, which is no evidence of equality."
DIFFERENCES_NOTE = f"Each memory minus the best, in percentage points. {_RULES_NOTE}"
SCORES_NOTE = f"Each memory's best score within each budget, at the compared length. {_RULES_NOTE}"
_SCORE_COLUMNS = ["value", "low", "high", "answered", "asked", "coverage", "overflowed", "max_working_bytes"]


def build_best_section(panel: Panel, ranking: pd.DataFrame) -> Section | None:
    if ranking.empty:
        return None
    best_entries = ranking.drop_duplicates("budget").set_index("budget")
    has_best, verdicts = best_entries["verdict"] == BEST, ranking["verdict"]
    names = ranking["arm"].map(lambda arm_index: panel.arms[arm_index].memory_name)

    def join_names(mask: pd.Series) -> pd.Series:
        return names[mask].groupby(ranking["budget"]).agg("; ".join).reindex(best_entries.index, fill_value="")

    estimates = best_entries[["arm", "length"]].assign(arm=best_entries["arm"].where(has_best, NO_ARM))
    estimates = estimates.join(best_entries[_SCORE_COLUMNS].where(has_best, axis=0)).assign(
        not_told_apart=join_names(ranking["competes"] & ~verdicts.isin([BEST, WORSE])),
        too_few_streams=(verdicts == TOO_FEW_STREAMS).groupby(ranking["budget"]).any(),
        worse=join_names(verdicts == WORSE),
        overflow=join_names((ranking["overflowed"] > 0) | (verdicts == OVER_BUDGET)),
    )
    text_columns = {
        "budget": estimates.index.map(formatting.format_budget_size),
        "arm": estimates["arm"],
        "length": format_lengths(panel, estimates),
        panel.metric_name: pd.Series(format_cells(best_entries), estimates.index).where(has_best, "no arm competes"),
        "working": estimates["max_working_bytes"].map(formatting.format_bytes),
        "not told apart": estimates["too_few_streams"].map({True: f"({TOO_FEW_STREAMS}) ", False: ""})
        + estimates["not_told_apart"],
        "worse": (verdicts == WORSE).groupby(ranking["budget"]).sum().map(str),
        "overflow": estimates["overflow"],
    }
    numeric_frame = estimates.reset_index().rename(columns={"value": panel.metric_name})
    return Section(panel, numeric_frame, pd.DataFrame(text_columns).reset_index(drop=True), omits_budget=True)


def build_score_section(panel: Panel, ranking: pd.DataFrame) -> Section | None:
    """Return a row for each memory, with its best score within each budget."""
    if ranking.empty:
        return None
    first_arms = {arm.memory_index: index for index, arm in reversed(panel.arms.items())}
    cells = ranking.assign(
        arm=[first_arms[panel.arms[index].memory_index] for index in ranking["arm"]],
        heading=ranking["budget"].map(formatting.format_budget_size),
    )
    texts = pd.Series(format_cells(ranking)).where(ranking["competes"], ranking["verdict"]).tolist()
    numeric_frame = ranking[["arm", "budget", "length"]].join(
        ranking[_SCORE_COLUMNS].where(ranking["competes"], axis=0)
    )
    text_frame = pivot_cells(cells, ["arm"], "heading", texts)
    return Section(panel, numeric_frame.rename(columns={"value": panel.metric_name}), text_frame, omits_budget=True)


def build_difference_section(panel: Panel, ranking: pd.DataFrame) -> Section | None:
    if ranking.empty:
        return None
    percentage_points = 100 * ranking[["difference", "difference_low", "difference_high"]].dropna()
    differences = [formatting.format_signed_interval(*row) for row in percentage_points.to_numpy()]
    text_columns = {
        "budget": ranking["budget"].map(formatting.format_budget_size),
        "arm": ranking["arm"],
        "length": format_lengths(panel, ranking),
        panel.metric_name: pd.Series(format_cells(ranking)).where(ranking["competes"], ""),
        "working": ranking["max_working_bytes"].map(formatting.format_bytes),
        "difference": pd.Series(differences, percentage_points.index, str).reindex(ranking.index, fill_value=""),
        "p": ranking["p_adjusted"].map(formatting.format_p_value),
        "verdict": ranking["verdict"],
    }
    numeric_frame = ranking.assign(
        **{name: ranking[name].where(ranking["competes"]) for name in ("value", "low", "high")}
    )
    return Section(panel, numeric_frame.rename(columns={"value": panel.metric_name}), pd.DataFrame(text_columns))
