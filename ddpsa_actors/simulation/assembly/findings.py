"""What follows from the noisy statistics: the features, the counts and the start of a built-in model.

Of the source it reads only the columns, the classes and the shape of a record.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.learning.data.features import STEPS, Centring, Features, Scaling, steps_of
from ddpsa_actors.learning.data.labels import class_weights_in
from ddpsa_actors.learning.data.records import Column, SourceRecords
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.survey.survey import Json
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.data import features_with, has_custom_inputs
from ddpsa_actors.simulation.assembly.statistics import MOST_ROWS, has_columns, needs_moments

_LEAST_LIMIT, _TAIL_LIMIT = 3.0, 2.0
_GAIN_OF_CATEGORIES, _GAIN_OF_STEPS = 1.5, 2.0
_QUANTILES = np.linspace(-2.5, 2.5, 41)
_CHANCES = np.exp(-(_QUANTILES**2) / 2) / np.exp(-(_QUANTILES**2) / 2).sum()


def is_prepared(scenario: Scenario, supplied: Supplied, source: SourceRecords) -> bool:
    """Says whether this is a standardised table for a built-in model and loss, whose features can be centred."""
    is_own = has_custom_inputs(scenario, supplied) or supplied.loss is not None or scenario.model.loss
    return has_columns(scenario, source) and scenario.data.scale == "standard" and not is_own


def features_from(scenario: Scenario, supplied: Supplied, source: SourceRecords, findings: Json) -> Features:
    found, columns = findings["variables"], list(source.columns)
    for at, column in enumerate(columns):
        if column.categories and column.is_hashed:
            columns[at] = Column.hashed(column.name, found[at]["kept"], found[at].get("buckets", column.buckets))
    is_for_built_in = is_prepared(scenario, supplied, source)
    tails = tail_limit(findings) if is_for_built_in else math.inf

    def moments() -> Scaling:
        centre, spread, limit = np.array([_scaling_of(each, tails) for each in found[: len(columns) or None]]).T
        shape = (-1, 1, 1) if source.x.ndim == 4 else (-1,)
        return Scaling(centre.reshape(shape), spread.reshape(shape), limit.reshape(shape))

    features = features_with(scenario.data, columns, moments)
    if not is_for_built_in:
        return features
    target = None if source.classes else _scaling_of(found[-1], math.inf)[:2]
    features = replace(features, has_steps=scenario.model.kind == "additive", target=target)
    means, _, _, gains = _guesses(features, findings).T
    ranges = np.array([each.get("range") or (-1, 1) for each in found[:-1]], np.float64)
    return replace(features, centring=Centring(means, gains, ranges))


def tail_limit(findings: Json) -> float:
    """A row in a far tail would be clipped, or else call for more noise. That matters less the less noise there is."""
    return (
        max(_TAIL_LIMIT, (findings["count"] / findings["margin"]) ** 0.2)
        if findings["margin"] and findings["count"] > 0
        else math.inf
    )


def _scaling_of(found: Json, tails: float) -> tuple[float, float, float]:
    """A column that the sums could not place stays as it is within [-1, 1], where it can do no harm."""
    if not found.get("range"):
        return 0.0, 1.0, 1.0
    (low, high), mean = found["range"], found["mean"]
    spread = max(found["deviation"], (high - low) / 200)
    limit = max(_LEAST_LIMIT, (high - mean) / spread, (mean - low) / spread)
    if found.get("powers", 0) > 2:  # The rare value of a flag or a code is no tail, and keeps its place.
        limit = min(limit, max(tails, spread / max(min(mean - low, high - mean), spread / limit)))
    return mean, spread, limit


class _Guess(NamedTuple):
    """This is what the statistics suggest of one feature, before any centring."""

    mean: float
    variance: float
    size: float
    """Its mean distance from its mean."""
    gain: float

    @classmethod
    def of_flag(cls, share: float, gain: float) -> "_Guess":
        return cls(share, share * (1 - share), 2 * share * (1 - share), gain)


def _guesses(features: Features, findings: Json) -> Floats:
    """Returns a `_Guess` for each feature, as an array."""
    guesses, count = list[_Guess](), len(features.columns)
    scaling = features.scaling or Scaling(np.zeros(1), np.ones(1))
    centres, spreads = (np.broadcast_to(each, count) for each in (scaling.centre, scaling.spread))
    for column, found, centre, spread in zip(features.columns, findings["variables"], centres, spreads, strict=False):
        has_gaps = found["missing"] > 1.5 * found["missing_margin"]
        if column.categories is not None:
            guesses += [_Guess.of_flag(share, _GAIN_OF_CATEGORIES) for share in found["shares"]]
        else:
            guesses += _of_numbers(found, centre, spread, 1 - found["missing"] * has_gaps, features.has_steps)
        if features.fill is not None:  # Where no gap stands above the noise, the weight would be noise alone.
            guesses.append(_Guess.of_flag(found["missing"], 1.0) if has_gaps else _Guess(0, 0, 0, 0))
    return np.array(guesses)


def _of_numbers(found: Json, centre: float, spread: float, present: float, has_steps: bool) -> Iterator[_Guess]:
    if not found["range"]:
        yield from [_Guess(0, 0.1, 0.3, 1), *[_Guess(0, 0, 0, 0)] * len(STEPS) * has_steps]
        return
    deviation = found["deviation"] / spread
    yield _Guess((found["mean"] - centre) / spread, present * deviation**2, 0.8 * present * deviation, 1)
    low, high = found["range"]
    is_flag = found["powers"] == 1 and low == 0
    for values in steps_of(_QUANTILES.clip((low - centre) / spread, (high - centre) / spread)).T if has_steps else ():
        apart = values - (mean := _CHANCES @ values)
        yield _Guess(mean, _CHANCES @ apart**2, _CHANCES @ abs(apart), _GAIN_OF_STEPS * (not is_flag))


class Sizes(NamedTuple):
    """These are the likely sizes of a row's features, with the 1 that a bias multiplies."""

    squared: float
    absolute: float
    directions: int
    largest_variance: float
    """A cautious guess, along any direction."""


def sizes_of(features: Features, findings: Json) -> Sizes:
    means, variances, sizes, gains = _guesses(features, findings).T
    means, gains = (0 * means, gains) if features.centring else (means, np.ones(len(gains)))
    varying, steady = float(gains**2 @ variances), 1 + float(means @ means)
    absolute = 1 + float(gains @ np.maximum(sizes, abs(means)))
    return Sizes(varying + steady, absolute, 1 + int(np.count_nonzero(gains * variances)), varying / 2 + steady)


def class_shares(scenario: Scenario, source: SourceRecords, findings: Json) -> Floats:
    """Returns each class's part of the loss. They add up to less than 1 if some classes weigh less than others."""
    found = findings["variables"][-1]
    shares = np.clip(found["shares"], max(found["margin"] / 2, 1e-6), 1)
    return np.maximum(shares / shares.sum() * class_weights_in(scenario.data, source.classes), 1e-9)


def base_outputs(scenario: Scenario, source: SourceRecords, findings: Json) -> Floats:
    """Returns the outputs that fit best if nothing is known of a row."""
    logits = np.log(class_shares(scenario, source, findings)) if source.classes else np.zeros(1)
    return logits - logits.mean()


def counts_from(findings: Json, clients: int) -> Ints:
    """Returns each client's number of records as it is public, which is an even part of the noisy total."""
    total = min(MOST_ROWS, max(findings["count"] or 0, (findings["margin"] or 0) / 2, 1))
    return np.diff(np.rint(np.linspace(0, total, clients + 1))).astype(np.int64)


def about_findings(scenario: Scenario, source: SourceRecords, findings: Json) -> Iterator[str]:
    """Warns of the columns that the noise has hidden."""
    names, found = [repr(each.name) for each in source.columns], findings["variables"]
    names += [f"the target {scenario.data.target!r}"] * (has_columns(scenario, source) and not source.classes)
    named: list[tuple[str, Any]] = list(zip(names or [f"number {n}" for n in range(len(found))], found, strict=False))
    numeric = [name for name, each in named if each.get("range", True) is None and not each["is_empty"]]
    numeric, texts = numeric * needs_moments(scenario.data), [name for name, each in named if each.get("is_lost")]
    if numeric or texts:
        few = {"record": "rows", "person": "people", "client": "clients"}[scenario.privacy.unit]
        remedies = ["their ranges in data.bounds"] * bool(numeric) + ["their values in data.categories"] * bool(texts)
        lost = sorted([*numeric, *texts], key=lambda name: not name.startswith("the target"))
        yield (
            f"The table is too small for its columns and its budget: with so few {few}, the noise hides the scale or "
            f"the categories of {len(lost):,} of its {len(named):,} columns ({', '.join(lost[:8])}"
            f"{' and others' * (len(lost) > 8)}), which will be of little use. Declare {' and '.join(remedies)}, leave "
            "columns out, or raise privacy.statistics_share."
        )
