"""Holds the noise that was really added against the scenario. It takes nothing from the plan that made the noise."""

import math

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism
from ddpsa_actors.protocol.readings import Outcome, Update
from ddpsa_actors.scenario.ignored_keys import takes_effect
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.privacy import guarantee_for, mechanism_for, placement_for
from ddpsa_actors.simulation.simulation import Simulation

_FALSE_ALARM = 1e-12
_VOTE_SENSITIVITY = 0.5


class PromisedNoise:
    """The scale of a whole draw, worked out afresh from the scenario's figures and the model's shape."""

    def __init__(self, scenario: Scenario, mechanism: Mechanism, clients: int, layout: Layout) -> None:
        self._widths = [group.span.stop - group.span.start for group in layout.groups(scenario.clip_per)]
        multiplier, settings = _multiplier(scenario, clients), scenario.settings()
        placement = placement_for(scenario, clients)
        vote_share = scenario.clipping.budget_share if takes_effect("clipping.budget_share", settings) else 0.0

        def per_sensitivity(budget_share: float) -> float:
            return multiplier * (len(self._widths) / budget_share) ** (1 / mechanism.order)

        is_rounded_first = scenario.servers and (placement.parts > 1 or not placement.is_added_by_clients)
        step = 10.0**-scenario.sharing.digits if is_rounded_first else 0.0
        self._rounding = step * np.array(self._widths) ** (1 / mechanism.order)
        self._per_bound = per_sensitivity(1 - vote_share)
        self._of_votes = (
            [max(_VOTE_SENSITIVITY, step) * per_sensitivity(vote_share)] * len(self._widths) if vote_share else []
        )

    def scales(self, bounds: Floats) -> Floats:
        return np.concatenate([np.repeat(self._per_bound * (bounds + self._rounding), self._widths), self._of_votes])


def _multiplier(scenario: Scenario, clients: int) -> float:
    privacy = scenario.privacy
    if privacy.epsilon_per_round:
        return 1 / privacy.epsilon_per_round
    if privacy.noise_multiplier:
        return privacy.noise_multiplier
    # Only an accountant can spread a total. The run's own guarantee is not asked, since a party could change it.
    release = guarantee_for(scenario, clients).release
    assert release is not None
    return release.noise_per_sensitivity


class EnoughNoise(Invariant):
    """No round is released with too little noise, as the observer that the mode must resist meets it."""

    name = "enough-noise"

    def started(self, simulation: Simulation) -> None:
        super().started(simulation)
        scenario, clients = simulation.scenario, self.setup.clients
        self._values = self._small = 0
        self._bounds = simulation.parameter_server.bounds
        self._against = None
        if mechanism := mechanism_for(scenario):
            self._promised = PromisedNoise(scenario, mechanism, clients, Layout(simulation.learning.problem.model))
            self._median_size, self._against = mechanism.median_size, placement_for(scenario, clients).against

    def new_round(self) -> None:
        self._noise: dict[str, Floats] = {}

    def on_update(self, client: str, update: Update) -> None:
        if self._against == "all_servers":
            for release in update.releases:
                self._require_whole_draw(release.noise, release.bounds, f"the update of {client}")
            if self.simulation.scenario.releases_per_round > 1:
                self._require_noise_of_every_step(client, update)
        self._noise[client] = update.noise

    def _require_noise_of_every_step(self, client: str, update: Update) -> None:
        training, parameters = self.simulation.scenario.training, slice(self.setup.plan.parameters)
        draws = np.array([release.noise[parameters] for release in update.releases])
        expected = draws.sum(axis=0) * training.local_learning_rate / training.sample_rate
        is_whole = np.allclose(update.noise[parameters], expected, 1e-6, 1e-9 * np.abs(update.noisy).max())
        self.require(
            is_whole and len(draws) == training.local_steps,
            f"the update of {client} lacks the noise of some local step",
        )

    def on_outcome(self, outcome: Outcome) -> None:
        bounds, self._bounds = self._bounds, outcome.bounds
        if outcome.total is None or outcome.released is None or bounds is None:
            return
        if self._against == "models":
            self._require_whole_draw(outcome.released - outcome.total, bounds, "the released sum")
        elif self._against == "parameter_server_with_clients":
            self._require_whole_draw(
                self._hidden_from_colluders(outcome), bounds, "the sum, less the colluders' parts,"
            )

    def _hidden_from_colluders(self, outcome: Outcome) -> Floats:
        scenario = self.simulation.scenario
        colluders = scenario.privacy.colluding_clients
        parts = scenario.min_clients(self.setup.clients) - colluders
        honest = [client for client in outcome.included[colluders:] if client in self._noise]
        self.require(len(honest) >= parts, f"{len(honest)} parts of noise are hidden from colluders, of {parts} needed")
        return np.sum([self._noise[client] for client in honest], axis=0)

    def _require_whole_draw(self, noise: Floats, bounds: Floats, what: str) -> None:
        scales = self._promised.scales(bounds)
        sizes = np.abs(noise[scales > 0]) / scales[scales > 0]
        bare = np.count_nonzero(sizes == 0)
        self.require(bare <= len(sizes) // 10_000, f"{what} has {bare} values without any noise")
        # Half of a whole draw's values lie under its median size. Hoeffding's bound says how many more may.
        self._values += len(sizes)
        self._small += int((sizes < self._median_size).sum())
        allowed = self._values / 2 + math.sqrt(-self._values * math.log(_FALSE_ALARM) / 2)
        self.require(
            self._small <= allowed,
            f"{self._small} of {self._values} noise values lie under the promised median size, where half should",
        )
