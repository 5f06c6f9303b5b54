"""Per-record gradients for any parameter: by torch.func, or one record at a time."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.losses import Loss

Parameters = dict[str, nn.Parameter]


def as_function_of(model: nn.Module, wanted: Parameters) -> Callable[[dict[str, Tensor], Inputs], Any]:
    """Each place is named once. Left to torch, a module that is listed twice would keep the stand-ins for good."""
    names = {id(each): name for name, each in wanted.items()}
    places = {
        place: names[id(each)]
        for path, module in model.named_modules()
        for place, each in module.named_parameters(path, recurse=False, remove_duplicate=False)
        if id(each) in names
    }

    def call(values: dict[str, Tensor], x: Inputs) -> Any:
        return torch.func.functional_call(
            model, {place: values[name] for place, name in places.items()}, (x,), tie_weights=False
        )

    return call


def vectorised(
    model: nn.Module, loss: Loss, wanted: Parameters, x: Inputs, y: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    call = as_function_of(model, wanted)

    def one_loss(parameters: dict[str, Tensor], record: Inputs, target: Tensor) -> Tensor:
        return loss(call(parameters, record[None]), target[None])[0]

    each_record = torch.vmap(torch.func.grad_and_value(one_loss), (None, 0, 0), randomness="different")
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        gradients, losses = each_record({name: each.detach() for name, each in wanted.items()}, x, y)
    return losses, gradients


def looped(model: nn.Module, loss: Loss, wanted: Parameters, x: Inputs, y: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    gradients = {name: each.new_zeros(len(x), *each.shape) for name, each in wanted.items()}
    losses = []
    for row in range(len(x)):
        value = loss(model(x[row : row + 1].clone()), y[row : row + 1])[0]
        losses.append(value.detach())
        if value.requires_grad:
            found = torch.autograd.grad(value, list(wanted.values()), allow_unused=True)
            for name, gradient in zip(wanted, found, strict=True):
                if gradient is not None:
                    gradients[name][row] = gradient.to_dense()
    return torch.stack(losses), gradients
