"""Axis scales and ticks. Ticks are few and fixed, since they dominate rendering time."""

import math
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import NullLocator

from memspan.plots import formatting

_MAX_TICKS = 7
_PERCENT_LABEL_WIDTH = 0.31
_BYTE_LABEL_WIDTH = 0.53  # inches for a tick label such as "256 KiB", with a gap


def _set_ticks(axis: Axis, ticks: Iterable[float], format_tick: Callable[[float], str]) -> None:
    ticks = list(ticks)
    axis.set_minor_locator(NullLocator())
    axis.set_ticks(ticks, [format_tick(tick) for tick in ticks])


def configure_proportion_axis(axes: Axes, label: str, axis_name: Literal["x", "y"] = "y") -> None:
    is_narrow = axis_name == "x" and _get_axes_width(axes) < 5 * _PERCENT_LABEL_WIDTH
    _set_ticks(getattr(axes, f"{axis_name}axis"), np.linspace(0, 1, 3 if is_narrow else 5), formatting.format_percent)
    axes.set(**{f"{axis_name}lim": (-0.04, 1.04), f"{axis_name}label": label})
    axes.grid(True, axis=axis_name)


def _get_axes_width(axes: Axes) -> float:
    return axes.bbox.width / axes.figure.dpi


def configure_size_axis(
    axes: Axes, label: str, tested_sizes: Iterable[float], extra_sizes: Iterable[float] = ()
) -> float:
    """Set a log x axis of tokens or facts that also spans `extra_sizes`. Return its width in log2 units."""
    tested_sizes = sorted(set(tested_sizes))
    log_sizes = np.log2([*tested_sizes, *extra_sizes])
    padding = max(0.08 * np.ptp(log_sizes), 0.15 if np.ptp(log_sizes) else 1)
    log_min, log_max = log_sizes.min() - padding, log_sizes.max() + padding
    ticks = tested_sizes
    ticks_overlap = len(tested_sizes) > 1 and np.diff(np.log2(tested_sizes)).min() < (log_max - log_min) / (
        _MAX_TICKS + 3
    )
    powers = range(max(math.ceil(log_min), 0), math.floor(log_max) + 1)
    if ticks_overlap or (len(powers) > 2 and any(size % 4 for size in tested_sizes)):
        step = math.ceil(len(powers) / _MAX_TICKS) or 1
        ticks = [2.0**power for power in powers if (power - 10) % step == 0] or tested_sizes[:1]
    axes.set_xscale("log", base=2)
    _set_ticks(axes.xaxis, ticks, formatting.format_size)
    axes.set(xlim=(2**log_min, 2**log_max), xlabel=label)
    return log_max - log_min


def _get_binary_ticks(log10_min: float, log10_max: float, max_count: int) -> list[float]:
    """Return evenly spaced powers of two between the bounds, on a grid that includes 1 MiB."""
    log2_min, log2_max = log10_min * math.log2(10), log10_max * math.log2(10)
    step = math.ceil((log2_max - log2_min) / max_count)
    return [
        2.0**power for power in range(max(math.ceil(log2_min), 0), math.floor(log2_max) + 1) if (power - 20) % step == 0
    ]


def configure_cost_axis(
    axes: Axes,
    axis_name: str,
    label: str,
    values: Iterable[float],
    format_tick: Callable[[float], str],
    tick_base: int = 10,
) -> float:
    """Set a log axis of costs. Zero has no logarithm, so it gets a separate tick; return that tick's position."""
    values = list(values)
    log_values = np.log10([value for value in values if value > 0] or [1.0])
    padding = max(0.07 * np.ptp(log_values), (1.1 - np.ptp(log_values)) / 2)
    log_min, log_max = log_values.min() - padding, log_values.max() + padding
    if tick_base == 2:
        axes_width = _get_axes_width(axes)
        ticks = _get_binary_ticks(log_min, log_max, int(axes_width / _BYTE_LABEL_WIDTH) if axis_name == "x" else 7)
    else:
        powers = range(math.floor(log_min), math.ceil(log_max) + 1)
        step = math.ceil((log_max - log_min) / (4 if axis_name == "x" else 6))
        multiples = (1, 3) if log_max - log_min < 2.2 else (1,)
        ticks = [multiple * 10.0**power for power in powers if power % step == 0 for multiple in multiples]
    ticks = [tick for tick in ticks if log_min <= math.log10(tick) <= log_max]
    zero_position = 10 ** (log_min - 0.14 * (log_max - log_min))
    if min(values, default=1) <= 0:
        ticks.insert(0, zero_position)
        log_min -= 0.18 * (log_max - log_min)
    axes.set(**{f"{axis_name}scale": "log"})
    _set_ticks(
        axes.xaxis if axis_name == "x" else axes.yaxis,
        ticks,
        lambda tick: "0" if tick == zero_position else format_tick(tick),
    )
    axes.set(**{f"{axis_name}lim": (10**log_min, 10**log_max), f"{axis_name}label": label})
    axes.grid(True, axis="y")
    return zero_position
