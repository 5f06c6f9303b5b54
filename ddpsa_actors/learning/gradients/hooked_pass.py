"""One forward and one backward pass for many records, with a hook at each layer that has a per-sample rule.

A hooked layer computes with detached parameters. So if autograd still finds a gradient for one of them, the model used
it somewhere else too, and the rule does not cover it. Such a parameter gets a copy for each record instead.
"""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ddpsa_actors.learning.gradients.compact_forms import CompactForm
from ddpsa_actors.learning.gradients.layers import LayerWithRule
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.model import Forward, IsolatedModel
from ddpsa_actors.learning.isolation.vectorised import Vectoriser


class HookedLayer(NamedTuple):
    """This is what went into a layer and what came back to it, with one row per record."""

    layer: LayerWithRule
    inputs: Tensor
    backprops: Tensor

    def forms(self, dtype: torch.dtype) -> dict[str, CompactForm]:
        """Returns the per-record gradients of its trainable parameters, by their names in the model."""
        module, rule, names = self.layer
        inputs = self.inputs.to(dtype) if self.inputs.is_floating_point() else self.inputs
        return rule.forms(module, names, inputs, self.backprops.to(dtype))


class _Call(NamedTuple):
    inputs: Tensor
    version: int
    """The version of the inputs, which a later write in place would raise."""
    edge: GradientEdge
    """Where the gradient of the outputs arrives."""

    def fits(self, backprops: Tensor) -> bool:
        """Says whether the inputs are still those that the layer computed with."""
        was_cast = self.inputs.is_floating_point() and self.inputs.dtype != backprops.dtype
        return self.inputs._version == self.version and not was_cast


class Pass(NamedTuple):
    """A parameter that is in none of these has no gradient."""

    losses: Tensor
    hooked: list[HookedLayer]
    materialised: dict[str, Tensor]
    """The [records, ...] gradients of parameters that no rule covers."""
    uncovered: list[LayerWithRule]
    """The layers that were used in a way which their rule does not cover. The pass has not got their gradients."""


def hooked_pass(
    model: IsolatedModel,
    layers: list[LayerWithRule],
    others: dict[str, nn.Parameter],
    x: Inputs,
    y: Tensor,
    draws: Draws,
    weights: Tensor | None = None,
) -> Pass:
    """`weights` multiply the records' losses. It raises `NeedsLoop` for a model that cannot take them all at once."""
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)

    def note(layer: LayerWithRule, inputs: Tensor, tap: Tensor) -> None:
        if tap.requires_grad:
            calls[layer.module].append(_Call(inputs.detach(), inputs._version, get_gradient_edge(tap)))

    def replacements(vectoriser: Vectoriser | None) -> dict[nn.Module, Forward]:
        return {each.module: partial(each.rule.call, each, vectoriser, partial(note, each)) for each in layers}

    copies: dict[Tensor, Tensor] = {
        each: each.detach().expand(len(y), *each.shape).requires_grad_() for each in others.values()
    }
    with model.all_at_once(x, y, draws, replacements, copies) as (_, losses):
        if not losses.requires_grad:
            return Pass(losses, [], {}, [])
        wanted: list[Any] = [*copies.values()]
        for layer in layers:
            wanted += [*layer.parameters(), *(each.edge for each in calls[layer.module])]
        total = (losses if weights is None else losses * weights).sum()
        gradients = iter(torch.autograd.grad(total, wanted, allow_unused=True))
    materialised = {name: each for name in others if (each := next(gradients)) is not None}
    found = Pass(losses.detach(), [], materialised, [])
    for layer in layers:
        is_used_elsewhere = any([next(gradients) is not None for _ in layer.names])  # noqa: C419
        used = [(call, each) for call in calls[layer.module] if (each := next(gradients)) is not None]
        is_repeated = len(used) > 1 and not isinstance(layer.module, nn.RNNBase)
        if is_used_elsewhere or is_repeated or not all(call.fits(each) for call, each in used):
            found.uncovered.append(layer)
        elif len(used) > 1:  # Further calls of a recurrent layer are further steps.
            inputs, backprops = zip(*((call.inputs, each) for call, each in used), strict=True)
            found.hooked.append(HookedLayer(layer, torch.cat(inputs, 1), torch.cat(backprops, 1)))
        elif used:
            found.hooked.append(HookedLayer(layer, used[0][0].inputs, used[0][1]))
    return found
