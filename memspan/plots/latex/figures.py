"""A `figure` environment with the caption of a figure."""

from memspan.plots.figures.chart import COLUMN_WIDTH
from memspan.plots.figures.layout import RenderedChart
from memspan.plots.latex.text import escape_latex


def format_latex_figure(rendered_chart: RenderedChart) -> str:
    name = rendered_chart.chart.name
    environment = "figure*" if rendered_chart.figure.get_figwidth() > COLUMN_WIDTH else "figure"
    lines = (
        "% Needs graphicx.",
        rf"\begin{{{environment}}}[tp]",
        r"\centering",
        rf"\includegraphics[width=\linewidth,height=0.8\textheight,keepaspectratio]{{figures/{name}.pdf}}",
        rf"\caption{{{escape_latex(rendered_chart.caption)}}}",
        rf"\label{{fig:{name}}}",
        rf"\end{{{environment}}}",
    )
    return "\n".join([*lines, ""])
