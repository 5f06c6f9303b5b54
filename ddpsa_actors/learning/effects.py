"""What a linear or an additive model makes of each column, in the columns' own units."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.data.features import Features
from ddpsa_actors.learning.data.records import Array

Json = Mapping[str, Any]
_POINTS, _FARTHEST = 41, 2.5


def _contrasts(description: Json, weights: Mapping[str, Array]) -> Floats:
    """Returns weights with the bias last, for each later class against the first, or for the target in its units."""
    rows = np.column_stack([weights["weight"], weights["bias"]]).astype(np.float64)
    if description["classes"]:
        return rows[1:] - rows[0]
    centre, spread = description.get("target", (0, 1))
    rows *= spread
    rows[:, -1] += centre
    return rows


def coefficients_of(description: Json, weights: Mapping[str, Array]) -> Any:
    """Named categories are compared with the first, and unnamed ones with those too rare to have a feature."""
    import pandas as pd

    features, rows = Features.described_by(dict(description)), _contrasts(description, weights)
    slopes, intercepts, names = rows[:, :-1], rows[:, -1], features.names or list(map(str, range(rows.shape[1] - 1)))
    is_used = features.centring.gain != 0 if features.centring else np.ones(len(names), bool)
    if features.centring:
        slopes = slopes * features.centring.gain
        intercepts = intercepts - slopes @ features.centring.offset
    if scaling := description["scaling"]:
        shape = description["x"]["shape"] or len(names)
        centre, spread = (np.broadcast_to(scaling[key], shape).ravel() for key in ("centre", "spread"))
        slopes = slopes / spread
        intercepts = intercepts - slopes @ centre
    for at, column in enumerate(features.columns):
        if column.categories and not column.is_hashed:
            first = slopes[:, (own := features.positions_of(at))[0]].copy()
            slopes[:, own] -= first[:, None]
            intercepts = intercepts + first
    listed, values = ["intercept", *np.array(names, object)[is_used]], np.column_stack([intercepts, slopes[:, is_used]])
    table = pd.DataFrame({"feature": listed * len(values), "coefficient": values.ravel()})
    if len(values) > 1:
        classes = description["classes"]
        table.insert(0, "class" if classes else "output", np.repeat(classes[1:] or range(len(values)), len(listed)))
    elif description["classes"]:
        with np.errstate(over="ignore"):
            table["odds_ratio"] = np.exp(table.coefficient)
    return table


class Effect(NamedTuple):
    """This is what one column adds to the model's outputs, beside what it adds for the average row."""

    column: str
    values: Any
    """Numbers as the column has them, or its categories."""
    scaled: Floats | None
    """The numbers in standard deviations from the mean."""
    added: Floats
    """[values, outputs]"""


def effects_of(description: Json, read_weights: Callable[[], Mapping[str, Array]]) -> list[Effect]:
    """Returns the effects of a built-in linear or additive model on a standardised table, the strongest first."""
    if "centring" not in description or (weights := read_weights()).keys() != {"weight", "bias"}:
        return []
    features, slopes, effects = Features.described_by(dict(description)), _contrasts(description, weights)[:, :-1], []
    assert features.scaling is not None
    assert features.scaling.limit is not None
    centre, spread, limit = features.scaling.centre, features.scaling.spread, features.scaling.limit
    for at, column in enumerate(features.columns):
        scaled = None if column.categories else np.linspace(-1, 1, _POINTS) * min(limit[at], _FARTHEST)
        cells = np.arange(len(column.categories or ())) if scaled is None else centre[at] + spread[at] * scaled
        if scaled is not None:
            cells = cells.clip(*description["centring"]["ranges"][at])
            scaled = (cells - centre[at]) / spread[at]
        x, own = np.zeros((len(cells), len(features.columns))), features.positions_of(at)
        x[:, at] = cells
        added = features.of(x, np.arange(len(x)))[:, own] @ slopes[:, own].T
        effects.append(Effect(column.name, column.categories or cells, scaled, added))
    return sorted(effects, key=lambda each: -np.ptp(each.added, axis=0).max())
