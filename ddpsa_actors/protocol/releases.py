"""How a client's update is made of noisy sums: one, or with record-level local steps, one for each step."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ddpsa_actors.learning.local_work import Batch, LocalSgd
from ddpsa_actors.learning.optimizer import GradientAt
from ddpsa_actors.protocol.readings import Prepared

AddNoise = Callable[[Batch], Prepared]
"""Clips and adds noise. The result has no shares yet."""


class OneRelease:
    def update(self, batch: Batch, noised: AddNoise) -> Prepared:
        return noised(batch)


@dataclass(frozen=True)
class NoisedSteps(OneRelease):
    """A batch is one client. It sends start minus end times its number of records, and the mean of any votes."""

    sgd: LocalSgd
    sample_rate: float
    penalty: GradientAt | None

    def update(self, batch: Batch, noised: AddNoise) -> Prepared:
        sgd, parameters, step_size = self.sgd, len(batch.weights), self.sgd.step_sizes(batch.clients).item()
        moved, steps = np.zeros(parameters), []
        with np.errstate(all="ignore"):  # A run may diverge; its figures then say so.
            for step in range(sgd.steps):
                weights = (batch.weights - moved).astype(batch.weights.dtype)
                # Every step has a round number of its own, so that any stream gives it fresh draws, a user's too.
                steps.append(noised(batch._replace(round=(batch.round - 1) * sgd.steps + step + 1, weights=weights)))
                moved = moved + step_size * steps[-1].noisy[0, :parameters] + sgd.pull(weights, moved, self.penalty)
            weight = sgd.learning_rate / self.sample_rate
            noisy, noise = sum(each.noisy for each in steps), sum(each.noisy - each.exact for each in steps)
            scales = np.where(
                np.arange(steps[0].noisy.shape[1]) < parameters, weight, 1 / (sgd.steps * self.sample_rate)
            )
            noisy = noisy * scales
            noisy[0, :parameters] = moved * (weight / step_size)
        clipped = replace(steps[0].clipped, non_finite=np.sum([each.clipped.non_finite for each in steps], axis=0))
        return Prepared(batch, clipped, noisy - noise * scales, noisy, [], tuple(steps))
