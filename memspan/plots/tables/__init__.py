"""Every table of a report."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from memspan.plots.ranking import Ranking
from memspan.plots.results import Panel
from memspan.plots.tables import breakdowns, budgets, capacity, decision, differences, loss, metrics, settings
from memspan.plots.tables.breakdowns import CELLS_NOTE
from memspan.plots.tables.comparison import build_comparison_section, format_comparison_note
from memspan.plots.tables.table import Section, Table

_TYPES_NOTE = f"On the questions that every arm was asked, if there are any. {CELLS_NOTE}"
_LONGMEMEVAL_NOTE = f"Abstention questions count in the overall and per-type scores too. {CELLS_NOTE}"
_ABSENT_NOTE = "How often the arm rightly said that a key was never stated. No other score counts these."
_FAILURES_NOTE = "Shares of all questions asked. A question that the oracle also got wrong blames the reader."


def _applies_to_panel(table_name: str, panel: Panel) -> bool:
    return table_name in ("metrics", "settings") or (table_name == "loss") == panel.measures_loss


def build_tables(panels: Sequence[Panel], threshold: float | None, question_count: int) -> dict[str, Table]:
    """Return the tables for which `panels` have data, starting with the decision table."""
    get_ranking = cache(Ranking)
    table_specs: list[tuple[str, str, str, Callable[[Panel], Section | None]]] = [
        (
            "decision",
            "Which memory to choose",
            decision.format_decision_note(question_count),
            lambda panel: decision.build_decision_section(panel, get_ranking(panel), question_count),
        ),
        (
            "comparison",
            "Comparison",
            format_comparison_note(threshold),
            partial(build_comparison_section, threshold=threshold),
        ),
        (
            "best_by_budget",
            "Best memory at each budget",
            budgets.BEST_NOTE,
            lambda panel: budgets.build_best_section(panel, get_ranking(panel).by_budget),
        ),
        (
            "by_budget",
            "Score at each budget",
            budgets.SCORES_NOTE,
            lambda panel: budgets.build_score_section(panel, get_ranking(panel).by_budget),
        ),
        ("loss", "Loss on plain text", loss.LOSS_NOTE, loss.build_loss_section),
        ("longmemeval", "LongMemEval accuracy", _LONGMEMEVAL_NOTE, breakdowns.build_longmemeval_section),
        ("by_length", "Score at each length", CELLS_NOTE, breakdowns.build_length_section),
        ("metrics", "Named metrics at each length", CELLS_NOTE, metrics.build_length_section),
        ("by_seed", "Score of each training seed", CELLS_NOTE, breakdowns.build_seed_section),
        ("capacity", "Capacity of fixed states", capacity.CAPACITY_NOTE, capacity.build_capacity_section),
        ("differences", "Paired differences", differences.DIFFERENCES_NOTE, differences.build_difference_section),
        (
            "differences_by_length",
            "Paired differences at each length",
            differences.DIFFERENCES_NOTE,
            differences.build_length_difference_section,
        ),
        (
            "differences_by_budget",
            "Paired differences from the best at each budget",
            budgets.DIFFERENCES_NOTE,
            lambda panel: budgets.build_difference_section(panel, get_ranking(panel).by_budget),
        ),
        ("question_types", "Score by question type", _TYPES_NOTE, breakdowns.build_question_type_section),
        ("metrics_by_type", "Named metrics by question type", _TYPES_NOTE, metrics.build_question_type_section),
        ("absent_keys", "Keys never stated", _ABSENT_NOTE, breakdowns.build_absent_key_section),
        ("failures", "Why answers failed", _FAILURES_NOTE, breakdowns.build_failure_section),
        ("settings", "Generation settings", settings.SETTINGS_NOTE, settings.build_settings_section),
    ]
    tables = {}
    for name, title, note, build_section in table_specs:
        if sections := [
            section for panel in panels if _applies_to_panel(name, panel) and (section := build_section(panel))
        ]:
            tables[name] = Table(name, title, note, sections)
    return tables
