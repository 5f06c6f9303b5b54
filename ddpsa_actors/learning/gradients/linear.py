"""Linear regression, the paper's task, in closed form: autograd would cost more than the rest of its round."""

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.gradients.layers import rule_for
from ddpsa_actors.learning.losses import Loss, squared_error


def is_linear_regression(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> bool:
    kinds = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
    hooks = (getattr(model, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}") for kind in kinds)
    return (
        type(model) is nn.Linear
        and rule_for(model) is not None
        and not any(hooks)
        and list(dict(model.named_parameters())) == ["weight", "bias"]
        and all(each.requires_grad and each.dtype == x.dtype == y.dtype for each in model.parameters())
        and loss is squared_error
        and x.ndim == 2
        and x.is_cpu
        and x.dtype in (torch.float32, torch.float64)
    )


def regression_gradients(weights: Floats, x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """The gradients as [parameters, records], and the losses."""
    inputs, targets = x.T.copy(), y.reshape(len(y), -1).T
    outputs = len(targets)
    gradients = np.empty((len(weights), len(x)))
    with np.errstate(all="ignore"):
        # Unlike a matrix product, einsum uses no threads, whose number would change the last bits.
        errors = np.einsum("oi,ir->or", weights[:-outputs].reshape(outputs, -1), inputs)
        errors += weights[-outputs:, None]
        errors -= targets
        backprops = errors * (2 / outputs)
        gradients[:-outputs] = (backprops[:, None] * inputs).reshape(-1, len(x))
        gradients[-outputs:] = backprops
        return gradients, np.einsum("or,or->r", errors, errors).astype(np.float64) / outputs
