"""The defences that need to see each update: a check of its norm, and robust ways to aggregate."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Caught
from ddpsa_actors.federation.max_norm import MaxNorm
from ddpsa_actors.federation.private_sum import ParameterServer
from ddpsa_actors.federation.protocol import Aborted, Defence
from ddpsa_actors.scenario.modes import AGGREGATES
from ddpsa_actors.scenario.tables import Defences


class UnsharedDefence(Defence):
    def accepted(self, parameter_server: ParameterServer, updates: dict[str, Floats]) -> dict[str, Floats]:
        """Returns the updates that are to be included, by client."""
        return updates

    def terms(self, updates: list[Floats]) -> list[Floats]:
        """Returns what is added up in place of the included updates."""
        return updates


class NormCheck(MaxNorm, UnsharedDefence):
    def accepted(self, parameter_server: ParameterServer, updates: dict[str, Floats]) -> dict[str, Floats]:
        with np.errstate(over="ignore"):
            norms = {client: np.linalg.norm(each.astype(np.float64)) for client, each in updates.items()}
        if rejected := [client for client, norm in norms.items() if not norm <= self.bound.proved_norm]:
            parameter_server.left_out |= dict.fromkeys(rejected, "its update is longer than defences.max_norm allows")
            parameter_server.report(Caught(parameter_server.round, self.name, tuple(rejected)))
        return {client: each for client, each in updates.items() if client not in parameter_server.left_out}


class RobustAggregate(UnsharedDefence):
    name = "aggregate"
    keeps_the_sum = False

    def __init__(self, settings: Defences, rule: Callable[[Floats, int], Floats]) -> None:
        self._settings, self._rule = settings, rule
        self.fewest_clients = AGGREGATES[str(settings.aggregate)].fewest_clients(settings.byzantine or 0)

    def terms(self, updates: list[Floats]) -> list[Floats]:
        """The robust mean times the number of clients stands for their sum."""
        if len(updates) < self.fewest_clients:
            raise Aborted(f"{len(updates)} clients got through, and defences.aggregate needs {self.fewest_clients}")
        with np.errstate(over="ignore"):
            return [len(updates) * self._rule(np.array(updates, np.float64), self._settings.byzantine or 0)]

    @property
    def summary(self) -> dict[str, Any]:
        return {"rule": self._settings.aggregate}


def median(updates: Floats, byzantine: int) -> Floats:
    return np.median(updates, axis=0)


def trimmed_mean(updates: Floats, byzantine: int) -> Floats:
    """Leaves out the `byzantine` largest and smallest values of each coordinate (Yin et al., ICML 2018)."""
    return np.sort(updates, axis=0)[byzantine : len(updates) - byzantine].mean(axis=0)


def krum(updates: Floats, byzantine: int) -> Floats:
    """Picks the update that is closest to its n - byzantine - 2 nearest others (Blanchard et al., NeurIPS 2017)."""
    from scipy.spatial.distance import pdist, squareform

    distances = np.sort(squareform(pdist(updates, "sqeuclidean")), axis=1)
    return updates[distances[:, 1 : len(updates) - byzantine - 1].sum(axis=1).argmin()]
