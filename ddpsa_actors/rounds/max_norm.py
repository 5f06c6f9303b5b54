"""What `defences.max_norm` is under every protocol: honest clients scale down, and a longer update is left out."""

from dataclasses import replace
from typing import Any

from ddpsa_actors.learning.clipped_sums import Batch, Clipped
from ddpsa_actors.privacy.norm_bound import NormBound
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.rounds.client import ClientSteps
from ddpsa_actors.rounds.events import Prepared
from ddpsa_actors.rounds.protocol import Defence


class MaxNorm(Defence):
    """A protocol derives from it, and adds its own way of checking the norm."""

    name = "max_norm"

    def __init__(self, plan: Plan) -> None:
        self.bound = bound_in(plan)
        self.steps = ScalesNoisyUpdateDown if self.bound.follows_noise else ScalesClippedSumDown

    @property
    def summary(self) -> dict[str, Any]:
        return {"proved_norm": self.bound.proved_norm}


class ScalesClippedSumDown(ClientSteps):
    def clip(self, batch: Batch) -> Clipped:
        clipped = super().clip(batch)
        return replace(clipped, sums=clipped.sums * bound_in(self.plan).scaled_down(clipped.sums))


class ScalesNoisyUpdateDown(ClientSteps):
    def _noisy_sums(self, batch: Batch) -> Prepared:
        release = super()._noisy_sums(batch)
        if self._ignores_max_norm:
            return release
        factors = bound_in(self.plan).scaled_down(release.noisy)
        return Prepared(batch, release.clipped, factors * release.exact, factors * release.noisy, [], (release,))


def bound_in(plan: Plan) -> NormBound:
    assert plan.norm_bound is not None
    return plan.norm_bound
