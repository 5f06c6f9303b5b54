"""Per-record gradients of parameters that have no per-sample rule: by torch.func, or one record at a time.

In a model with random layers they share one pass with the layers that have a rule, since two passes would draw two
masks for one record.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ddpsa_actors.learning.gradients.hooked_pass import HookedLayer, hooked_pass, standing_in
from ddpsa_actors.learning.gradients.layers import LayerWithRule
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


class Gradients(NamedTuple):
    losses: Tensor
    hooked: list[HookedLayer]
    materialised: dict[str, Tensor]


def vectorised_beside_rules(
    model: nn.Module,
    loss: Loss,
    layers: list[LayerWithRule],
    shapes: list[torch.Size],
    others: Parameters,
    x: Inputs,
    y: Tensor,
) -> Gradients:
    """`shapes` are those of one record's outputs at each layer. The gradient of a zero added there is the backprop."""
    call = as_function_of(model, others)
    numbers = {layer.module: number for number, layer in enumerate(layers)}

    def one_loss(
        parameters: dict[str, Tensor], zeros: list[Tensor], record: Inputs, target: Tensor
    ) -> tuple[Tensor, Any]:
        seen = {}

        def forward(layer: LayerWithRule, *arguments: Any, **keywords: Any) -> Any:
            number = numbers[layer.module]
            answer, seen[number], _ = layer.rule.call(layer, 1, zeros[number], *arguments, **keywords)
            return answer

        with standing_in(layers, forward):
            value = loss(call(parameters, record[None]), target[None])[0]
        return value, (value, seen)

    zeros = [layer.parameters()[0].new_zeros(shape) for layer, shape in zip(layers, shapes, strict=True)]
    each_record = torch.vmap(
        torch.func.grad(one_loss, (0, 1), has_aux=True), (None, None, 0, 0), randomness="different"
    )
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        (gradients, backprops), (losses, inputs) = each_record(
            {name: each.detach() for name, each in others.items()}, zeros, x, y
        )
    return Gradients(
        losses, [HookedLayer(layer, inputs[at][:, 0], backprops[at]) for at, layer in enumerate(layers)], gradients
    )


def looped_beside_rules(
    model: nn.Module, loss: Loss, layers: list[LayerWithRule], others: Parameters, x: Inputs, y: Tensor
) -> Gradients | None:
    """Returns None if the records do not all use the layers alike."""
    rows = (slice(row, row + 1) for row in range(len(x)))
    passes = [hooked_pass(model, loss, layers, x[row].clone(), y[row], others=list(others.values())) for row in rows]
    shapes = {tuple(each.inputs.shape for each in one.hooked) for one in passes}
    if len(shapes) > 1 or len(passes[0].hooked) < len(layers):
        return None
    hooked = [
        HookedLayer(own[0].layer, torch.cat([each.inputs for each in own]), torch.cat([each.backprops for each in own]))
        for own in zip(*(one.hooked for one in passes), strict=True)
    ]
    by_parameter = zip(others.items(), *(one.of_others for one in passes), strict=True)
    gradients = {
        name: torch.stack([torch.zeros_like(parameter) if each is None else each.to_dense() for each in found])
        for (name, parameter), *found in by_parameter
    }
    return Gradients(torch.cat([one.losses for one in passes]), hooked, gradients)
