"""Every figure of a report."""

from collections.abc import Sequence

from memspan.plots.figures.capacity import build_capacity_charts
from memspan.plots.figures.categories import build_category_charts
from memspan.plots.figures.chart import Chart
from memspan.plots.figures.costs import build_cost_charts
from memspan.plots.figures.curves import build_curve_charts
from memspan.plots.figures.depth import build_depth_charts
from memspan.plots.figures.trade_offs import build_trade_off_charts
from memspan.plots.results import Panel


def build_charts(panels: Sequence[Panel]) -> list[Chart]:
    """Return the charts for which `panels` have data. The first is accuracy by memory if there are budgets."""
    accuracy_panels = [panel for panel in panels if not panel.measures_loss]
    charts = [
        *build_curve_charts(panels),
        *build_depth_charts(accuracy_panels),
        *build_trade_off_charts(accuracy_panels),
        *build_cost_charts(panels),
        *build_capacity_charts(accuracy_panels),
        *build_category_charts(accuracy_panels),
    ]
    has_budgets = any(panel.memory_budgets for panel in panels)
    return sorted(charts, key=lambda chart: not (has_budgets and chart.name == "accuracy_by_memory"))
