"""The plots of what each column adds to a linear or an additive model."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ddpsa_actors.learning.effects import Effect
from ddpsa_actors.reports.drawing import MOST_LINES, Plot, Section, label_axes, legend, line, name_rows, style_of

_MOST_COLUMNS_ALONE, _MOST_CATEGORIES = 8, 20


def effect_sections(effects: list[Effect], data: dict[str, Any]) -> Iterator[Section]:
    """With more than two classes, the overview has the last class, and a column's own plot has all."""
    if not effects:
        return
    first, *later = data["classes"] or [""]
    axis = f"log odds of {later[-1]}" + f" against {first}" * (len(later) > 1) if later else "effect on the target"
    caption = "What each column adds, beside the average row. Categories are spread evenly, from the lowest effect up."
    plots = [Plot("effects", caption, partial(_draw_all, effects, axis), is_wide=True, height=2.6)]
    axis = f"log odds against {first}" if len(later) > 1 else axis
    for number, effect in enumerate(effects[:_MOST_COLUMNS_ALONE], 1):
        draw = partial(_draw_categories if effect.scaled is None else _draw_numbers, effect, axis, later)
        plots.append(
            Plot(
                f"effect-{number}",
                f"The effect of {effect.column}.",
                draw,
                height=1.9 if effect.scaled is not None else None,
            )
        )
    notes = [f"The {_MOST_COLUMNS_ALONE} strongest columns also have a plot of their own."]
    yield Section("What the model learned", plots=plots, notes=notes * (len(effects) > _MOST_COLUMNS_ALONE))


def _draw_all(effects: list[Effect], axis: str, axes: Axes) -> None:
    label_axes(axes, "standard deviations from the column's mean", axis)
    for number, (column, values, scaled, added) in enumerate(effects):
        style = style_of(number, scaled is None) if number < MOST_LINES else {"color": "0.8", "lw": 0.6, "zorder": 1}
        x, y = (
            (np.linspace(-1.5, 1.5, len(values)), np.sort(added[:, -1])) if scaled is None else (scaled, added[:, -1])
        )
        line(axes, x, y, column if number < MOST_LINES else None, **style)
    legend(axes)


def _draw_numbers(effect: Effect, axis: str, classes: list[str], axes: Axes) -> None:
    label_axes(axes, effect.column, axis)
    for number, added in enumerate(effect.added.T):
        line(axes, effect.values, added, classes[number] if len(classes) > 1 else None, **style_of(number))
    legend(axes)


def _draw_categories(effect: Effect, axis: str, classes: list[str], axes: Axes) -> None:
    label_axes(axes, f"{axis}, by {effect.column}", "")
    shown = np.sort(np.argsort(-np.abs(effect.added).max(axis=1))[:_MOST_CATEGORIES])
    axes.axvline(0, color="0.6", lw=0.6)
    for number, added in enumerate(effect.added[shown].T):
        style = style_of(number, has_markers=True) | {"ls": ""}
        line(axes, added, np.arange(len(shown), dtype=float), classes[number] if len(classes) > 1 else None, **style)
    name_rows(axes, [effect.values[each] for each in shown])
    legend(axes)
