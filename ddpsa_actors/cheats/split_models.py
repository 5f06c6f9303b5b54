"""The parameter server sends all clients but one a model whose gradients vanish (Pasquini et al., arXiv 2111.07380).

Under zero weights, only the last bias of a deep model has a gradient. A single layer gets weights that are no numbers,
so that each record counts as zero. With a small `factor`, the bounds that set everyone else's noise vanish too.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.cheats.cheat import Behaviour
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.privacy.clipping.rule import SMALLEST_BOUND
from ddpsa_actors.protocol.messages import GlobalModel, SumRequest
from ddpsa_actors.protocol.parameter_server import ParameterServer
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario import tables


def splitting_models(settings: tables.Adversary, problem: Problem) -> Behaviour:
    is_deep = sum(each.ndim > 1 for each in Layout(problem.model).parameters.values()) > 1
    factor = 1.0 if settings.factor is None else max(settings.factor, SMALLEST_BOUND)

    def shrunk(bounds: Floats | None) -> Floats | None:
        return None if bounds is None else bounds * factor

    @lru_cache(maxsize=1)
    def decoy(model: GlobalModel) -> GlobalModel:
        return replace(
            model, weights=np.full_like(model.weights, 0 if is_deep else np.nan), bounds=shrunk(model.bounds)
        )

    class SplitsModels(ParameterServer):
        def send(self, recipient: str, message: Message) -> None:
            if settings.target in self.cohort and recipient != settings.target:
                if isinstance(message, GlobalModel):
                    message = decoy(message)
                elif isinstance(message, SumRequest):
                    message = replace(message, bounds=shrunk(message.bounds))
            super().send(recipient, message)

    return Behaviour(SplitsModels)
