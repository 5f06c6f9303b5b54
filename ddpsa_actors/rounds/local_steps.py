"""Local steps under record-level privacy: each step is a noisy clipped sum, and the client sends where they led."""

from dataclasses import replace

import numpy as np

from ddpsa_actors.learning.clipped_sums import Batch
from ddpsa_actors.rounds.client import ClientSteps
from ddpsa_actors.rounds.events import Prepared


class TakesLocalSteps(ClientSteps):
    """A batch is one client. It sends start minus end times its number of records, and the mean of any votes."""

    def _noisy_sums(self, batch: Batch) -> Prepared:
        assert self.setup.local_steps is not None
        sgd, sample_rate, penalty = self.setup.local_steps
        parameters, step_size = len(batch.weights), sgd.step_sizes(batch.clients).item()
        moved, steps = np.zeros(parameters), []
        with np.errstate(all="ignore"):  # A run may diverge, and its metrics then say so.
            for step in range(sgd.steps):
                weights = (batch.weights - moved).astype(batch.weights.dtype)
                # Every step has a round number of its own, so that any stream gives it fresh draws, a user's too.
                number = (batch.round - 1) * sgd.steps + step + 1
                steps.append(super()._noisy_sums(batch._replace(round=number, weights=weights)))
                moved = moved + step_size * steps[-1].noisy[0, :parameters] + sgd.pull(weights, moved, penalty)
            weight = sgd.learning_rate / sample_rate
            noisy, noise = sum(each.noisy for each in steps), sum(each.noisy - each.exact for each in steps)
            scales = np.where(np.arange(self.plan.length) < parameters, weight, 1 / (sgd.steps * sample_rate))
            noisy = noisy * scales
            noisy[0, :parameters] = moved * (weight / step_size)
        clipped = replace(steps[0].clipped, non_finite=np.sum([each.clipped.non_finite for each in steps], axis=0))
        return Prepared(batch, clipped, noisy - noise * scales, noisy, [], tuple(steps))
