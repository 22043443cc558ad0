"""Formats numbers for display."""

import math

import numpy as np

from memspan.specs.sizes import format_size as format_size_option

MISSING_TEXT = "n/a"


def format_size(value: float) -> str:
    """Format a token or fact count in the command line's units: 4k is 4,096."""
    for multiplier, suffix in ((2**20, "M"), (2**10, "k")):
        if value >= multiplier and not (value % 1000 == 0 and value % 1024 and value < 10**6):
            return f"{_format_mantissa(value / multiplier)}{suffix}"
    return f"{value:,.0f}"


def format_length(value: float, unit: str) -> str:
    if value == 0:
        return "as given"
    return format_size(value) if unit == "tokens" else f"{format_size(value)} {unit}"


def format_checkpoint(length: float, unit: str) -> str:
    return f"at {format_size(length)} {unit}" if length else "histories as given"


def format_length_range(min_length: float, max_length: float, unit: str) -> str:
    if min_length == max_length:
        return format_length(max_length, unit)
    return f"{format_length(min_length, 'tokens')} to {format_length(max_length, unit)}"


def format_bytes(value: float) -> str:
    """Format in binary units, as `--memory-budget` is given: a budget of 64k is 64 KiB."""
    if math.isnan(value):
        return MISSING_TEXT
    for multiplier, suffix in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if value >= multiplier:
            return f"{_format_mantissa(value / multiplier)} {suffix}"
    return f"{value:.0f} B"


def format_budget_size(memory_budget: int) -> str:
    """Format `memory_budget` exactly, so that different budgets have different names."""
    text = format_size_option(memory_budget)
    return f"{text} B" if text.isdigit() else f"{text[:-1]} {text[-1].upper()}iB"


def format_budget(memory_budget: int) -> str:
    return f"≤{format_budget_size(memory_budget)}" if memory_budget else "no budget"


def format_usd(value: float) -> str:
    if math.isnan(value):
        return MISSING_TEXT
    return f"${np.format_float_positional(value, precision=3, fractional=False, trim='-')}"


def format_number(value: float) -> str:
    if math.isnan(value):
        return MISSING_TEXT
    return f"{value:,.0f}" if value >= 10 or value == 0 else f"{float(f'{value:.2g}'):.6f}".rstrip("0").rstrip(".")


def format_cost(value: float) -> str:
    return "<0.001" if 0 < value < 0.001 else format_number(value)


def format_decimal_count(value: float) -> str:
    """Format a tick value in decimal: 100,000, where `format_size` could use a binary suffix (98k)."""
    return f"{value / 10**6:,.0f} million" if value >= 10**6 else format_number(value)


def format_percent(value: float) -> str:
    if math.isnan(value):
        return MISSING_TEXT
    # Add a decimal place where rounding would otherwise give exactly 100% or 0%.
    if 0.995 <= value < 1:
        return f"{min(100 * value, 99.9):.1f}%"
    return f"{max(100 * value, 0.1):.1f}%" if 0 < value <= 0.005 else f"{value:.0%}"


def format_percent_interval(value: float, low: float, high: float) -> str:
    return f"{format_percent(value)} [{math.floor(100 * low + 1e-9)}, {math.ceil(100 * high - 1e-9)}]"


def format_mean_interval(value: float, low: float, high: float) -> str:
    """The bounds are NaN for one stream, and are then omitted."""
    return f"{value:z.3f}" + ("" if math.isnan(low) else f" [{low:z.3f}, {high:z.3f}]")


def format_coverage(scored_count: int, question_count: int) -> str:
    return f"{format_percent(scored_count / question_count)} of {question_count:,}" if question_count else MISSING_TEXT


def _format_mantissa(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}".removesuffix(".0")


def format_p_value(p_value: float) -> str:
    return "" if math.isnan(p_value) else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def format_signed_interval(value: float, low: float, high: float) -> str:
    return f"{value:+z.1f} [{low:+z.1f}, {high:+z.1f}]"
