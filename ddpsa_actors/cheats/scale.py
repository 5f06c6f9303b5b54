"""A client multiplies its clipped sum, past any bound. Secret sharing hides that from everyone."""

from dataclasses import replace

import numpy as np

from ddpsa_actors.cheats.cheat import Behaviour
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.protocol.client import Client
from ddpsa_actors.protocol.client_steps import ClientSteps
from ddpsa_actors.scenario import tables

_LARGEST = 1e150


def scaling(settings: tables.Adversary, problem: Problem) -> Behaviour:
    class Scales(Client):
        class steps(ClientSteps):
            def clip(self, batch: Batch) -> Clipped:
                return scaled(super().clip(batch), -10.0 if settings.factor is None else settings.factor)

    return Behaviour(Scales)


def scaled(clipped: Clipped, factor: float) -> Clipped:
    sums = np.nan_to_num(clipped.sums.astype(np.float64)).clip(-_LARGEST, _LARGEST)
    return replace(clipped, sums=sums * factor)
