"""The same clipped sum by each of Opacus's modes."""

import warnings

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping

from benchmarks.contender import Work, repeating
from benchmarks.lora_workloads import compared, lora_task, record_losses

warnings.filterwarnings("ignore", "Full backward hook")


def hooks(name: str, has_dropout: bool) -> Work:
    model, x, y = lora_task(name, has_dropout)
    hooked = GradSampleModule(model, loss_reduction="sum")

    def step() -> np.ndarray:
        hooked.zero_grad(set_to_none=True)
        record_losses(hooked(**x).logits, y).sum().backward()
        gradients = [each.grad_sample.flatten(1) for each in model.parameters() if each.requires_grad]
        factors = (1 / torch.stack([each.norm(dim=1) for each in gradients]).norm(dim=0)).clamp(max=1)
        return torch.cat([factors @ each for each in gradients]).detach().numpy()

    return compared(repeating(step), has_dropout)


def ghost(name: str, has_dropout: bool) -> Work:
    model, x, y = lora_task(name, has_dropout)
    hooked = GradSampleModuleFastGradientClipping(model, max_grad_norm=1.0, loss_reduction="sum")

    def step() -> np.ndarray:
        """As Opacus's own loss wrapper does it, for a loss per record that is no stock criterion."""
        hooked.zero_grad(set_to_none=True)
        losses = record_losses(hooked(**x).logits, y)
        losses.sum().backward(retain_graph=True)
        factors = hooked.get_clipping_coef()
        model.zero_grad()
        hooked.disable_hooks()
        (factors * losses).sum().backward()
        hooked.enable_hooks()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]).numpy()

    return compared(repeating(step), has_dropout)
