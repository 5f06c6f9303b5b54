"""The scale of a whole draw, worked out afresh from the scenario's figures and the model's shape.

Of the run's own plan it takes only the size of a lattice's steps, on which no guarantee depends.
"""

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.scenario.modes import is_custom
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.encoding import Lattice

_VOTE_SENSITIVITY = 0.5


class PromisedNoise:
    def __init__(self, scenario: Scenario, guarantee: Guarantee, layout: Layout, lattice: Lattice | None) -> None:
        """`guarantee` is a new one, since a party could change the run's."""
        mechanism, placement, vote_share = guarantee.mechanism, guarantee.placement, guarantee.rule.vote_share
        assert mechanism is not None
        self._widths = [group.size for group in layout.groups(scenario.clip_per)]
        multiplier = _multiplier(scenario, guarantee)

        def per_sensitivity(budget_share: float) -> float:
            return multiplier * (len(self._widths) / budget_share) ** (1 / mechanism.order)

        is_rounded_first = mechanism.is_integer or (
            scenario.servers and (placement.parts > 1 or not placement.is_added_by_clients)
        )
        self._lattice, self._step = lattice, 10.0**-scenario.sharing.digits if is_rounded_first and not lattice else 0.0
        self.is_on_lattice = bool(lattice) and (mechanism.is_integer or not placement.is_added_by_clients)
        # A whole client's update can be rounded without growing.
        grows = is_rounded_first and not (self.is_on_lattice and guarantee.unit.is_whole_client)
        self._rounding_steps = bool(grows) * np.array(self._widths) ** (1 / mechanism.order)
        self._per_bound = per_sensitivity(1 - vote_share)
        self._of_votes = (
            [max(_VOTE_SENSITIVITY, self._step) * per_sensitivity(vote_share)] * len(self._widths) if vote_share else []
        )

    def scales(self, bounds: Floats) -> Floats:
        steps = bounds / self._lattice.resolutions if self._lattice else self._step
        by_group, of_votes = self._per_bound * (bounds + steps * self._rounding_steps), np.array(self._of_votes)
        if self._lattice and self.is_on_lattice:
            by_group, of_votes = by_group / steps, of_votes * self._lattice.vote_resolution
        return np.concatenate([np.repeat(by_group, self._widths), of_votes])


def _multiplier(scenario: Scenario, guarantee: Guarantee) -> float:
    privacy, release = scenario.privacy, guarantee.release
    if privacy.noise_multiplier:
        return privacy.noise_multiplier
    if privacy.epsilon_per_round and not is_custom(privacy.mechanism):
        return 1 / privacy.epsilon_per_round
    assert release is not None
    return release.noise_per_sensitivity  # Only an accountant can spread a total.
