"""The parameter server's optimizer: torch's own update rules on one flat vector."""

import numpy as np
import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ddpsa_actors.arrays import Floats
from ddpsa_actors.scenario.tables import Training

OptimizerState = dict[str, Floats]


def step(settings: Training, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
    """Returns new weights, since messages in flight still hold the old ones. Updates `state` in place."""

    def slot(name: str, like: Floats = weights) -> torch.Tensor:
        if name not in state:
            state[name] = np.zeros_like(like)
        return torch.from_numpy(state[name])

    weights = weights.copy()
    parameters, gradients = [torch.from_numpy(weights)], [torch.from_numpy(gradient.astype(weights.dtype))]
    rate = settings.learning_rate
    if settings.optimizer == "sgd":
        velocity = slot("velocity") if settings.momentum else None
        sgd(
            parameters,
            gradients,
            [velocity],
            foreach=False,
            lr=rate,
            momentum=settings.momentum,
            weight_decay=0,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
    else:
        steps = slot("steps", np.zeros(1, np.float32))
        adam(
            parameters,
            gradients,
            [slot("mean")],
            [slot("square")],
            [],
            [steps],
            fused=True,
            lr=rate,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )
    return weights
