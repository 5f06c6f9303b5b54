"""What a report is made of, and the habits by which each of its figures fits a column and can be read in grey."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import visible
from ddpsa_actors.reports.text import TextTable, shortened

COLUMN_INCHES, PAGE_INCHES = 3.25, 6.75
MOST_LINES = 10
_FONT_SIZE = 8
_COLOURS = "#0072b2", "#e69f00", "#000000", "#009e73", "#d55e00", "#56b4e9", "#882255", "#999999", "#332288", "#cc79a7"
_MARKERS = "os^DvP<X>*"
_DASHES = (
    (),
    (4, 1.5),
    (1, 1.2),
    (5, 1.2, 1, 1.2),
    (9, 2),
    (4, 1, 1, 1, 1, 1),
    (2, 2.5),
    (8, 1.2, 3, 1.2),
    (1, 3),
    (3, 3, 1, 3),
)
_HATCHES = "", "////", "....", "xxxx", "\\\\\\\\", "||||", "++++", "oo", "----", "**"
_MOST_POINTS, _LONGEST_LABEL = 800, 160
_BELOW = "legend-below"


@dataclass(frozen=True)
class Plot:
    name: str
    """Its file name, without a suffix."""
    caption: str
    draw: Callable[[Axes], None]
    """It draws on one Axes, which may be part of a user's figure, and touches nothing else."""
    is_wide: bool = False
    """Whether it takes the whole width of the page. Its file for a paper still fits one column."""
    height: float | None = 2.3
    """Its height in inches, without a legend below it. With None, it follows from the labels of the rows."""


@dataclass(frozen=True)
class Section:
    title: str
    tables: Sequence[TextTable] = ()
    plots: Sequence[Plot] = ()
    notes: Sequence[str] = ()


def figure_of(plot: Plot, inches: float = COLUMN_INCHES, new_figure: Callable[..., Figure] = Figure) -> Axes:
    """Draws the plot on a figure of its own, which is as high as its labels and its legend need."""
    with matplotlib.rc_context({"font.size": _FONT_SIZE, "axes.linewidth": 0.6, "hatch.linewidth": 0.5}):
        figure = new_figure(figsize=(inches, plot.height or 2), layout="constrained", dpi=150)
        axes = figure.subplots()
        axes.tick_params(labelsize=_FONT_SIZE - 1, width=0.6)
        plot.draw(axes)
    if (height := plot.height) is None:
        lines = [each.get_text().count("\n") + 1 for each in axes.get_yticklabels()]
        height = (0.7 if axes.get_xlabel() else 0.9) + len(lines) * (0.05 + 0.115 * max(lines))
    if (key := axes.get_legend()) and key.get_gid() == _BELOW:
        height += key.get_window_extent().height / figure.dpi
    figure.set_figheight(height)
    return axes


def label_axes(axes: Axes, x: str, y: str) -> None:
    axes.set(xlabel=literal(x, 50), ylabel=literal(y, 32))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, lw=0.5)
    axes.set_axisbelow(True)
    if x == "round":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [literal(each, round(8.5 * _inches_of(axes))) for each in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(False, axis="y")


def style_of(number: int, has_markers: bool = False) -> dict[str, Any]:
    """Returns the style of a line. Any two differ in their dashes or markers, and not in colour alone."""
    dashes = _DASHES[number % len(_DASHES)]
    style = {"color": _COLOURS[number % len(_COLOURS)], "ls": (0, dashes) if dashes else "-"}
    return style | ({"marker": _MARKERS[(number + number // len(_DASHES)) % len(_MARKERS)]} if has_markers else {})


def bar_style(number: int) -> dict[str, Any]:
    fill = style_of(number)["color"], 0.45
    return {"facecolor": fill, "edgecolor": "0.15", "lw": 0.4, "hatch": _HATCHES[number % len(_HATCHES)]}


def line(axes: Axes, x: Any, y: Floats, label: str | None = None, **style: Any) -> None:
    """Skips rounds without a value, and thins a long series."""
    if len(shown := _shown(y)):
        style = style_of(0) | {"marker": "." if len(shown) <= 3 else "", "lw": 1.1, "markersize": 4} | style
        axes.plot(np.asarray(x)[shown], y[shown], label=label and literal(label, 44), **style)


def roc_curves(axes: Axes, curves: Iterable[tuple[str, Any]]) -> None:
    """Labels the axes, and draws each named curve of [points, 2]. A missing curve still uses up its style."""
    label_axes(axes, "false positive rate", "true positive rate")
    for number, (name, points) in enumerate(curves):
        if points:
            false, true = np.array(points).T
            line(axes, false, true, name, marker="", **style_of(number))


def band(axes: Axes, x: Any, low: Floats, high: Floats, number: int) -> None:
    shown = _shown(low + high)
    axes.fill_between(np.asarray(x)[shown], low[shown], high[shown], color=style_of(number)["color"], alpha=0.15, lw=0)


def log_scale(axes: Axes, which: Literal["x", "y"], ticks: Sequence[float] = ()) -> None:
    """Makes an axis logarithmic, if anything on it is positive, with ticks that are plain numbers."""
    if not getattr(axes.dataLim, f"{which}max") > 0:
        return
    axis = axes.xaxis if which == "x" else axes.yaxis
    getattr(axes, f"set_{which}scale")("log", nonpositive="mask")
    axis.set_major_locator(ticker.FixedLocator(sorted(set(ticks))) if 0 < len(set(ticks)) <= 6 else _RoundTicks())
    axis.set_major_formatter(_PlainNumbers())
    axis.set_minor_locator(ticker.NullLocator())


def legend(axes: Axes, handles: Sequence[Artist] = ()) -> None:
    """Puts a short legend in the plot, and a long one beside or below it, where it hides nothing."""
    entries = list(handles) or axes.get_legend_handles_labels()[0]
    longest = max((len(str(each.get_label())) for each in entries), default=0)
    style: dict[str, Any] = {"handles": entries, "fontsize": "small", "handlelength": 3, "labelspacing": 0.3}
    if not 0 < len(entries) <= 2 * MOST_LINES:
        return
    has_bars = any(isinstance(each, LineCollection) for each in axes.collections)
    if len(entries) <= 2 and longest <= 20 and not (handles or axes.containers or has_bars):
        axes.legend(**style, framealpha=0.8, edgecolor="none")
    elif _inches_of(axes) > 5:
        axes.legend(**style, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    else:
        gap = 4.8 if axes.get_xlabel() else 0.5
        style |= {"borderaxespad": 0, "columnspacing": 1, "ncols": 2 if longest <= 16 else 1}
        key = axes.legend(**style, loc="upper right", frameon=False)
        drop = ScaledTranslation(0, -gap * key.prop.get_size() / 72, axes.figure.dpi_scale_trans)
        key.set_bbox_to_anchor((1, 0), axes.transAxes + drop)
        key.set_gid(_BELOW)


def literal(text: str, width: int = _LONGEST_LABEL) -> str:
    """Wraps a label. Matplotlib would read $ as mathematics, and hide a label that starts with _."""
    text = visible(shortened(text, _LONGEST_LABEL))
    wrapped = textwrap.fill(text, width, break_on_hyphens=False)
    return (" " if text.startswith("_") else "") + wrapped.replace("$", r"\$")


def _shown(values: Floats) -> Any:
    known = np.flatnonzero(np.isfinite(values))
    return known[np.unique(np.linspace(0, len(known) - 1, _MOST_POINTS).astype(int))] if len(known) else known


def _inches_of(axes: Axes) -> float:
    """Returns the width of the Axes' own part of its figure."""
    cell = axes.get_subplotspec()
    return axes.figure.bbox.width / axes.figure.dpi * (len(cell.colspan) / cell.get_gridspec().ncols if cell else 1)


class _RoundTicks(ticker.Locator):
    def __call__(self) -> Any:
        low, high = sorted(self.axis.get_view_interval())  # type: ignore[union-attr]
        if low <= 0:
            return []
        if (decades := math.log10(high) - math.log10(low)) < 1:
            return ticker.MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)
        subs = (1, 2, 5) if decades < 2 else (1, 3) if decades < 3 else (1,)
        return ticker.LogLocator(subs=subs, numticks=7 if len(subs) > 1 else 5).tick_values(low, high)

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        locator = ticker.LogLocator()
        locator.set_axis(self.axis)
        return locator.nonsingular(v0, v1)


class _PlainNumbers(ticker.Formatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        low, high = sorted(self.axis.get_view_interval())  # type: ignore[union-attr]
        if x <= 0 or (low > 1e-4 and high < 1e6):
            return f"{x:,.6g}"
        digits, _, exponent = f"{x:.3e}".partition("e")
        return f"$10^{{{int(exponent)}}}$" if high > 1e3 * low else f"{float(digits):g}e{int(exponent)}"
