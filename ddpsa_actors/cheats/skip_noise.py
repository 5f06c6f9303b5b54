"""A client adds no noise. Nobody can tell, and the others' sum has that much less."""

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.cheats.cheat import Behaviour
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.protocol.client import Client
from ddpsa_actors.protocol.client_steps import ClientSteps
from ddpsa_actors.scenario import tables


class SkipsNoise(Client):
    class steps(ClientSteps):
        def noise(self, bounds: Floats, batch: Batch) -> Floats:
            return np.zeros((len(batch.clients), self.plan.length))


def skipping_noise(settings: tables.Adversary, problem: Problem) -> Behaviour:
    return Behaviour(SkipsNoise)
