"""The style shared by all figures."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style

from memspan.plots.arms import COLOUR_COUNT, STANDARD_KINDS
from memspan.plots.figures.fonts import get_font_families
from memspan.plots.results import CONTROLS, ReportArm

TEXT_COLOUR, SECONDARY_COLOUR, GRID_COLOUR = "#1a1a1a", "#595959", "#e6e6e6"
CHANCE_STYLE: dict[str, Any] = {"color": "#b3b3b3", "linewidth": 2.2, "alpha": 0.6, "zorder": 1}
MIN_DRAWN_CHANCE = 0.01  # a lower line would coincide with the grid line at 0%

_RC_PARAMS: dict[Any, Any] = {
    "font.size": 7,
    "text.parse_math": False,  # render "$" in names literally
    "text.usetex": False,
    "text.hinting": "no_hinting",  # faster, and the text has the same width in every format
    "text.color": TEXT_COLOUR,
    "axes.linewidth": 0.6,
    "axes.edgecolor": SECONDARY_COLOUR,
    "axes.labelsize": 7.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": GRID_COLOUR,
    "grid.linewidth": 0.5,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "xtick.major.pad": 2,
    "ytick.major.pad": 2,
    "hatch.linewidth": 0.5,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.hashsalt": "memspan",  # deterministic SVG ids
}

# Okabe and Ito's palette, with grey and black for the controls; then colours far from all earlier ones in Oklab.
# Markers and dashes distinguish the arms in greyscale.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#8c8c8c", "#000000"),
    *("#7700bb", "#7a3300", "#22ccff", "#88cc00", "#ee0088", "#1b5200", "#1111aa", "#9988ff", "#f0d000", "#990033"),
)
_BOW_TIE_MARKER = ((-1, -1), (1, 1), (1, -1), (-1, 1), (-1, -1))
_MARKERS = ("o", "s", "^", "D", "v", "h", "*", "P", "<", ">", "p", "d", (4, 1, 0), _BOW_TIE_MARKER, "H", "8")
_DASHES = ((), (3.5, 2.5), (4, 2, 1, 2))  # the gaps show a solid line that lies underneath
_SMALL_MARKERS = ("*", "P", "p", (4, 1, 0))


@contextmanager
def use_report_style() -> Iterator[None]:
    """Override the user's matplotlibrc within the context, and restore it on exit."""
    with matplotlib.style.context(["default", _RC_PARAMS, {"font.family": list(get_font_families())}]):
        yield


def get_arm_style(arm: ReportArm, has_line: bool = True) -> dict[str, Any]:
    """Return the `Line2D` keyword arguments for `arm`."""
    marker = _MARKERS[arm.style_index % len(_MARKERS)]
    is_control = arm.kind in CONTROLS
    dashes = (
        (1, 1.5) if is_control else _DASHES[0 if arm.style_index < len(STANDARD_KINDS) else 1 + arm.style_index % 2]
    )
    return {
        "color": _COLOURS[arm.style_index % COLOUR_COUNT],
        "marker": marker,
        "markersize": 5 if marker in _SMALL_MARKERS else 3.8,
        "markeredgewidth": 0.7,
        "linestyle": ((0, dashes) if dashes else "-") if has_line else "none",
        "linewidth": 0.9 if is_control else 1.2,
    }
