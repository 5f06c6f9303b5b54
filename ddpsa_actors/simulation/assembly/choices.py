"""Gathers the facts for the rule that chooses a table's training settings, and says what other trust would buy."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from operator import attrgetter

import numpy as np

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.features import Features
from ddpsa_actors.learning.data.splitting import Split
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.survey.survey import Json
from ddpsa_actors.scenario.choosing import BOUND, MOMENTUM, ROUNDS, Choices, Facts, after_statistics
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.scenario.modes import COMMON_BOUNDS, NONE
from ddpsa_actors.scenario.refusals import refuse_unfit_federation
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import has_trait
from ddpsa_actors.simulation.assembly.findings import Sizes, class_shares, counts_from, sizes_of, tail_limit
from ddpsa_actors.simulation.assembly.privacy import guarantee_for
from ddpsa_actors.simulation.assembly.statistics import phases_for

_RESIDUAL, _LARGEST_TAIL = 0.4, 10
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
    sizes, training, tails = sizes_of(features, findings), scenario.training, min(tail_limit(findings), _LARGEST_TAIL)
    if split.source.classes:
        shares = class_shares(scenario, split.source, findings)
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
    is_by_client = scenario.privacy.unit == "client"
    return Facts(
        length=error_in_l1 * of_gradient.absolute
        if scenario.clip_norm == "l1"
        else error * math.sqrt(of_gradient.squared),
        scale=scale * (_SCALE_OF_NETWORKS if hidden else 1),
        directions=sizes.directions,
        curvature=float(curvature * of_gradient.largest_variance),
        noise=_noise_by_rounds(scenario, supplied, split, findings, sizes.directions),
        reach=training.local_learning_rate * training.local_steps if is_by_client or training.local_steps > 1 else 1.0,
        clips_updates=is_by_client,
        sites=scenario.privacy.sites_per_person,
    )


def _through_layer(sizes: Sizes, width: int) -> Sizes:
    """Torch starts a layer so that each unit has a sixth of an input's mean square. Training and noise add to that."""
    active = width * sizes.squared / sizes.directions / 6
    return Sizes(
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
    cohort = guarantee.cohorts.expected_size
    units = guarantee.unit.expected_in_release(round(counts_from(findings, clients).sum() * cohort / clients))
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
        return (
            _facts(settled, supplied, split, features, findings).noise(settled.training.rounds) * settled.clipping.bound
        )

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
