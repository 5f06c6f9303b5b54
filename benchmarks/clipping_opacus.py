"""The same clipped sums by Opacus."""

import warnings

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.layers import DPLSTM
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn
from torch.nn import functional

from benchmarks.contender import Work, repeating
from benchmarks.workloads import image_task, text_task

warnings.filterwarnings("ignore", "Full backward hook")


def median_per_layer(kind: str) -> Work:
    """Opacus has no median L1 clipping, so its hooks give the gradients and a few tensor operations clip them."""
    model, x, y = image_task(kind)
    hooked = GradSampleModule(model, loss_reduction="sum")
    layers = [own for layer in model if (own := list(layer.parameters()))]

    def step() -> np.ndarray:
        hooked.zero_grad(set_to_none=True)
        functional.cross_entropy(hooked(x), y, reduction="sum").backward()
        sums = []
        for layer in layers:
            gradients = [parameter.grad_sample.flatten(1) for parameter in layer]
            norms = sum(each.abs().sum(1) for each in gradients)
            factors = (norms.quantile(0.5) / norms).clamp(max=1)
            sums += [factors @ each for each in gradients]
        return torch.cat(sums).numpy()

    return repeating(step)


def ghost(kind: str) -> Work:
    model, x, y = image_task(kind)
    hooked = GradSampleModuleFastGradientClipping(model, max_grad_norm=1.0, loss_reduction="sum")
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.SGD(model.parameters(), 0.0),
        noise_multiplier=0.0,
        max_grad_norm=1.0,
        expected_batch_size=len(x),
        loss_reduction="sum",
    )
    loss = DPLossFastGradientClipping(hooked, optimizer, nn.CrossEntropyLoss(reduction="sum"), "sum")

    def step() -> np.ndarray:
        optimizer.zero_grad(set_to_none=True)
        loss(hooked(x), y).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).numpy()

    return repeating(step)


def dp_lstm(width: int) -> Work:
    model, x, y = text_task(width, DPLSTM)
    hooked, own = GradSampleModule(model, loss_reduction="sum"), dict(model.named_parameters())
    parameters = [own[name] for name, _ in text_task(width)[0].named_parameters()]

    def step() -> np.ndarray:
        hooked.zero_grad(set_to_none=True)
        functional.cross_entropy(hooked(x), y, reduction="sum").backward()
        gradients = [each.grad_sample.flatten(1) for each in parameters]
        factors = (1 / torch.stack([each.norm(dim=1) for each in gradients]).norm(dim=0)).clamp(max=1)
        return torch.cat([factors @ each for each in gradients]).numpy()

    return repeating(step)
