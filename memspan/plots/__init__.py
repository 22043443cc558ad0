"""Statistics, figures and the HTML report: a pure function of the run store."""

from memspan.plots.report import Report

__all__ = ["Report"]
