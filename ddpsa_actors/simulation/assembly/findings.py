"""What follows from the noisy statistics: the features, the counts, a built-in model's start, and how it trains.

Of the source it reads only the columns, the classes and the shape of a record.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.features import STEPS, Centring, Features, Scaling, steps_of
from ddpsa_actors.learning.data.labels import class_weights_in
from ddpsa_actors.learning.data.records import Column, SourceRecords
from ddpsa_actors.learning.data.splitting import Split
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.survey.survey import Json
from ddpsa_actors.scenario.choosing import BOUND, MOMENTUM, ROUNDS, Choices, Facts, after_statistics
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.scenario.modes import COMMON_BOUNDS, NONE
from ddpsa_actors.scenario.refusals import refuse_unfit_federation
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import has_trait
from ddpsa_actors.simulation.assembly.data import features_with, has_custom_inputs
from ddpsa_actors.simulation.assembly.privacy import guarantee_for, units_in_release
from ddpsa_actors.simulation.assembly.statistics import MOST_ROWS, has_columns, needs_moments, phases_for

_LEAST_LIMIT, _TAIL_LIMIT = 3.0, 2.0
_GAIN_OF_CATEGORIES, _GAIN_OF_STEPS = 1.5, 2.0
_QUANTILES = np.linspace(-2.5, 2.5, 41)
_CHANCES = np.exp(-(_QUANTILES**2) / 2) / np.exp(-(_QUANTILES**2) / 2).sum()


def _can_be_centred(scenario: Scenario, supplied: Supplied, source: SourceRecords) -> bool:
    """Says whether this is a standardised table for a built-in model and loss, whose features can be centred."""
    is_own = has_custom_inputs(scenario, supplied) or supplied.loss is not None or scenario.model.loss
    return has_columns(scenario, source) and scenario.data.scale == "standard" and not is_own


def features_from(scenario: Scenario, supplied: Supplied, source: SourceRecords, findings: Json) -> Features:
    found, columns = findings["variables"], list(source.columns)
    for at, column in enumerate(columns):
        if column.categories and column.is_hashed:
            columns[at] = Column.hashed(column.name, found[at]["kept"], found[at].get("buckets", column.buckets))
    is_for_built_in = _can_be_centred(scenario, supplied, source)
    tails = _tail_limit(findings) if is_for_built_in else math.inf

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


def _tail_limit(findings: Json) -> float:
    """A row in a far tail would be clipped, or else call for more noise. That matters less the less noise there is."""
    count, margin = findings["count"], findings["margin"]
    return max(_TAIL_LIMIT, (count / margin) ** 0.2) if margin and count > 0 else math.inf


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


class _Sizes(NamedTuple):
    """These are the likely sizes of a row's features, with the 1 that a bias multiplies."""

    squared: float
    absolute: float
    directions: int
    largest_variance: float
    """A cautious guess, along any direction."""


def _sizes_of(features: Features, findings: Json) -> _Sizes:
    means, variances, sizes, gains = _guesses(features, findings).T
    means, gains = (0 * means, gains) if features.centring else (means, np.ones(len(gains)))
    varying, steady = float(gains**2 @ variances), 1 + float(means @ means)
    absolute = 1 + float(gains @ np.maximum(sizes, abs(means)))
    return _Sizes(varying + steady, absolute, 1 + int(np.count_nonzero(gains * variances)), varying / 2 + steady)


def _class_shares(scenario: Scenario, source: SourceRecords, findings: Json) -> Floats:
    """Returns each class's part of the loss. They add up to less than 1 if some classes weigh less than others."""
    found = findings["variables"][-1]
    shares = np.clip(found["shares"], max(found["margin"] / 2, 1e-6), 1)
    return np.maximum(shares / shares.sum() * class_weights_in(scenario.data, source.classes), 1e-9)


def base_outputs(scenario: Scenario, source: SourceRecords, findings: Json) -> Floats:
    """Returns the outputs that fit best if nothing is known of a row."""
    logits = np.log(_class_shares(scenario, source, findings)) if source.classes else np.zeros(1)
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


# How a built-in model trains, where the scenario leaves that to the run

_LARGEST_TAIL = 10
_RESIDUAL = 0.4
"""A residual is clipped at this part of the limit on the features."""
_SCALE_OF_NETWORKS = 0.35
"""A network starts from random features, which a long way of noisy steps would ruin."""
_USUAL_DELTA = 1e-5
_WORTH_SAYING = 1.2


def chosen_for(scenario: Scenario, supplied: Supplied, split: Split, features: Features, findings: Json) -> Choices:
    """Returns a value for each key that the scenario leaves to the run."""
    chosen = dict(scenario.provenance.chosen)
    if None not in chosen.values():
        return chosen
    keys = [ROUNDS, MOMENTUM] + [BOUND] * has_trait(scenario, COMMON_BOUNDS)
    settled = {key: attrgetter(key)(scenario) for key in keys if chosen.get(key, "given") is not None}
    facts = _facts(scenario, supplied, split, features, findings)
    found = after_statistics(facts, scenario.training.optimizer, settled)
    return {key: found[key] if value is None else value for key, value in sorted(chosen.items())}


def _facts(scenario: Scenario, supplied: Supplied, split: Split, features: Features, findings: Json) -> Facts:
    """Of the split it reads only the number of clients and the names of the classes."""
    sizes, training, tails = _sizes_of(features, findings), scenario.training, min(_tail_limit(findings), _LARGEST_TAIL)
    if split.source.classes:
        shares = _class_shares(scenario, split.source, findings)
        # Clipping takes most from a rare class, and so shrinks its risks. It gets room as far as the noise allows.
        room = min(1.7, 1 + 0.6 * max(0, shares.max() / shares.sum() - 0.5) * (tails - 1.6))
        if scenario.privacy.unit == "person" and findings["margin"]:  # A mean is shorter, and few people need the gain.
            room *= float(np.clip(findings["count"] / findings["margin"] / 50, 0.1, 1)) ** 0.5
        scale = 0.9 * math.sqrt(2)
        error, error_in_l1 = room * scale, room * 2
        curvature = shares.sum() * min(0.5, 2 * (1 - np.square(shares / shares.sum()).sum()))
    else:
        target, curvature = findings["variables"][-1], 2.0
        scale = 1.0 if features.target or not target["range"] else math.hypot(target["mean"], target["deviation"])
        error = error_in_l1 = 2 * scale * _RESIDUAL * tails
    hidden = scenario.model.hidden if scenario.model.kind == "mlp" else []
    of_gradient = reduce(_through_layer, hidden, sizes)
    is_by_client, is_in_l1 = scenario.privacy.unit == "client", scenario.clip_norm == "l1"
    return Facts(
        length=error_in_l1 * of_gradient.absolute if is_in_l1 else error * math.sqrt(of_gradient.squared),
        scale=scale * (_SCALE_OF_NETWORKS if hidden else 1),
        directions=sizes.directions,
        curvature=float(curvature * of_gradient.largest_variance),
        noise=_noise_by_rounds(scenario, supplied, split, findings, sizes.directions),
        reach=training.local_learning_rate * training.local_steps if is_by_client or training.local_steps > 1 else 1.0,
        clips_updates=is_by_client,
        sites=scenario.privacy.sites_per_person,
    )


def _through_layer(sizes: _Sizes, width: int) -> _Sizes:
    """Torch starts a layer so that each unit has a sixth of an input's mean square. Training and noise add to that."""
    active = width * sizes.squared / sizes.directions / 6
    return _Sizes(
        squared=1.5 * (1 + active + sizes.squared / 2),
        absolute=1 + math.sqrt(active * width / math.pi) + sizes.absolute * math.sqrt(width) / 5,
        directions=width,
        largest_variance=1 + (active + sizes.largest_variance) / 2,
    )


def _noise_by_rounds(
    scenario: Scenario, supplied: Supplied, split: Split, findings: Json, directions: int
) -> Callable[[int], float]:
    """Only under a pure total can the rounds differ from the scenario's, and a round's noise then grows with them."""
    clients, training = len(split.sizes), scenario.training
    guarantee = guarantee_for(scenario, clients, supplied, phases_for(scenario, split.source))
    units, cohort = units_in_release(guarantee, counts_from(findings, clients)), guarantee.cohorts.expected_size
    of_sampling, of_noise = (training.sample_rate < 1) / math.sqrt(units * directions), 0.0
    if release := guarantee.release:
        draws = guarantee.placement.draws_in_sum(cohort) / guarantee.unit.releases_per_round
        of_noise = release.mechanism.deviation * release.noise_per_sensitivity * math.sqrt(draws) / units
        of_noise *= guarantee.correlation.left_over(training.rounds)
    return lambda rounds: math.hypot(of_noise * rounds / training.rounds, of_sampling) / math.sqrt(rounds)


def budget_notes(
    scenario: Scenario, supplied: Supplied, split: Split, features: Features, findings: Json
) -> Iterator[str]:
    """Says how sure the chosen values are, and what a delta or distributed noise would buy."""
    privacy = scenario.privacy
    if None in scenario.provenance.chosen.values() and privacy.mechanism != NONE:
        yield "A run chooses from noisy statistics, so its bound and its learning rate will differ a little from these."
    if not (privacy.epsilon_total and has_trait(scenario, COMMON_BOUNDS) and scenario.provenance.chosen):
        return

    def noise_under(keys: Choices) -> float:
        other = load_scenario(scenario, keys)
        settled = other.with_chosen(chosen_for(other, supplied, split, features, findings))
        facts = _facts(settled, supplied, split, features, findings)
        return facts.noise(settled.training.rounds) * settled.clipping.bound

    units = "people" if privacy.unit == "person" else f"{privacy.unit}s"
    ways: dict[str, Choices] = {}
    if not privacy.delta:
        what = f"With privacy.delta = {_USUAL_DELTA:g} and Gaussian noise, the guarantee would no longer be pure"
        ways[what] = {"privacy.delta": _USUAL_DELTA, "privacy.mechanism": "gaussian"}
    if privacy.noise == "local":
        what = (
            'With privacy.noise = "distributed", you would trust that at most one site colludes and that the servers '
            "do not open an update"
        )
        ways[what] = {"privacy.noise": "distributed"}
    for what, keys in ways.items():
        with suppress(InputError):  # The scenario does not allow it.
            refuse_unfit_federation(load_scenario(scenario, keys), len(split.sizes))
            if (gain := noise_under({}) / noise_under(keys)) >= _WORTH_SAYING:
                yield f"{what}. That would buy as much as {gain:.2g} times as many {units}."
