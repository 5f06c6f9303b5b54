"""What a page is made of, and the plotting habits that its figures share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import visible
from ddpsa_actors.reports.text import TextTable

_MOST_POINTS = 800
_MOST_LEGEND_ENTRIES = 12


@dataclass(frozen=True)
class Plot:
    name: str
    """Its file name, without a suffix."""
    caption: str
    figure: Figure | bytes | Callable[[Axes], None]
    """A figure to save as SVG, or a finished PNG."""
    is_wide: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    tables: Sequence[TextTable] = ()
    plots: Sequence[Plot] = ()
    notes: Sequence[str] = ()


def new_axes(x_label: str, y_label: str, size: tuple[float, float] = (5.6, 3.4)) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=literal(x_label), ylabel=literal(y_label))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if x_label == "round":
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return figure, axes


def line(axes: Axes, x: Any, y: Floats, label: str | None = None, **style: Any) -> None:
    """Skips rounds without a reading, and thins a long series."""
    known = np.flatnonzero(np.isfinite(y))
    if len(known):
        shown = known[np.unique(np.linspace(0, len(known) - 1, _MOST_POINTS).astype(int))]
        style = {"marker": "." if len(known) <= 30 else "", "lw": 1.2} | style
        axes.plot(np.asarray(x)[shown], y[shown], label=label and literal(label), **style)


def finish(axes: Axes, log_y: bool = False) -> None:
    lines = axes.get_lines()
    if log_y and any((np.asarray(each.get_ydata(), float) > 0).any() for each in lines):
        axes.set_yscale("log", nonpositive="mask")
    if 0 < len(axes.get_legend_handles_labels()[0]) <= _MOST_LEGEND_ENTRIES:
        axes.legend(fontsize=8, framealpha=0.7, edgecolor="none")


def literal(text: str) -> str:
    """Matplotlib reads $ as mathematics, and hides a label that starts with _."""
    return (" " if text.startswith("_") else "") + visible(text).replace("$", r"\$")


def label_axes(axes: Axes, x: str, y: str) -> None:
    axes.set(xlabel=literal(x), ylabel=literal(y))


def style_of(number: int, has_markers: bool = False) -> dict[str, Any]:
    return {"color": f"C{number}", "marker": "o"}


def log_scale(axes: Axes, which: str, ticks: Sequence[float] = ()) -> None:
    axes.set(**{f"{which}scale": "log"})


def legend(axes: Axes) -> None:
    finish(axes)
