"""The defences that need to see each update: a check of its norm, and robust ways to aggregate."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.protocols.unshared.protocol import UnsharedParameterServer
from ddpsa_actors.rounds.events import Caught
from ddpsa_actors.rounds.max_norm import MaxNorm, bound_in
from ddpsa_actors.rounds.protocol import Defence
from ddpsa_actors.scenario.modes import AGGREGATES
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.tables import Defences


class ChecksNorms(UnsharedParameterServer):
    def _accepted(self, updates: dict[str, Floats]) -> dict[str, Floats]:
        with np.errstate(over="ignore"):
            norms = {client: np.linalg.norm(each.astype(np.float64)) for client, each in updates.items()}
        if rejected := [client for client, norm in norms.items() if not norm <= bound_in(self.plan).proved_norm]:
            self.left_out |= dict.fromkeys(rejected, "its update is longer than defences.max_norm allows")
            self.report(Caught(self.round, MaxNorm.name, tuple(rejected)))
        return super()._accepted({client: each for client, each in updates.items() if client not in self.left_out})


class NormCheck(MaxNorm):
    actors: ClassVar = {PARAMETER_SERVER: ChecksNorms}


class AggregatesRobustly(UnsharedParameterServer):
    def _release_from(self, updates: list[Floats]) -> None:
        """It releases the robust mean times the number of clients, which stands for their sum."""
        (rule,) = (each for each in self.setup.defences if isinstance(each, RobustAggregate))
        if len(updates) < rule.fewest_clients:
            self.abort(f"{len(updates)} clients got through, and defences.aggregate needs {rule.fewest_clients}")
            return
        with np.errstate(over="ignore"):
            self.release(len(updates) * rule.mean_of(np.array(updates, np.float64)))


class RobustAggregate(Defence):
    name = "aggregate"
    actors: ClassVar = {PARAMETER_SERVER: AggregatesRobustly}
    keeps_the_sum = False

    def __init__(self, settings: Defences, rule: Callable[[Floats, int], Floats]) -> None:
        self._settings, self._rule = settings, rule
        self.fewest_clients = AGGREGATES[str(settings.aggregate)].fewest_clients(settings.byzantine or 0)

    def mean_of(self, updates: Floats) -> Floats:
        return self._rule(updates, self._settings.byzantine or 0)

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
