"""What `defences.max_norm` is under every protocol: honest clients scale down, and a longer update is left out."""

from dataclasses import replace
from typing import Any

from ddpsa_actors.federation.events import Prepared
from ddpsa_actors.federation.private_sum import Stages
from ddpsa_actors.federation.protocol import Defence
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.privacy.plan import Plan


class MaxNorm(Defence):
    """A protocol derives from it, and adds its own way of checking the norm."""

    name = "max_norm"

    def __init__(self, plan: Plan) -> None:
        assert plan.norm_bound is not None
        self.bound = plan.norm_bound

    @property
    def summary(self) -> dict[str, Any]:
        return {"proved_norm": self.bound.proved_norm}

    def stages(self, stages: Stages) -> Stages:
        def clip(batch: Batch) -> Clipped:
            clipped = stages.clip(batch)
            return replace(clipped, sums=clipped.sums * self.bound.scaled_down(clipped.sums))

        def limit(release: Prepared) -> Prepared:
            factors = self.bound.scaled_down(release.noisy)
            exact, noisy = factors * release.exact, factors * release.noisy
            return Prepared(release.batch, release.clipped, exact, noisy, releases=(release,))

        return stages._replace(limit=limit) if self.bound.follows_noise else stages._replace(clip=clip)
