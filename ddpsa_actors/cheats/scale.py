"""A client multiplies its clipped sum, past any bound. Secret sharing hides that from everyone."""

from dataclasses import replace

import numpy as np

from ddpsa_actors.arrays import Words
from ddpsa_actors.cheats.cheat import Behaviour
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.protocol.client import Client
from ddpsa_actors.protocol.client_steps import ClientSteps
from ddpsa_actors.protocol.readings import Prepared
from ddpsa_actors.scenario import tables

_LARGEST = 1e150


class OversizedSteps(ClientSteps):
    def _encoded(self, own: Prepared) -> Words:
        """The noise is encoded by itself, or a sum that is cut off at the ring's edge would take it along."""
        if own.noisy_in_steps is not None:
            return super()._encoded(own)
        encoding = self.setup.encoding.at(own.batch.bounds)
        return encoding.ring.add(encoding.encode(own.exact), encoding.encode(own.noisy - own.exact))


def scaling(settings: tables.Adversary, problem: Problem) -> Behaviour:
    class Scales(Client):
        class steps(OversizedSteps):
            def clip(self, batch: Batch) -> Clipped:
                return scaled(super().clip(batch), -10.0 if settings.factor is None else settings.factor)

    return Behaviour(Scales)


def scaled(clipped: Clipped, factor: float) -> Clipped:
    sums = np.nan_to_num(clipped.sums.astype(np.float64)).clip(-_LARGEST, _LARGEST)
    return replace(clipped, sums=sums * factor)
