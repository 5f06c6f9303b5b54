"""Any torch optimizer as the parameter server's. It gets the released mean as each parameter's gradient."""

import copy
import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError, RunError, describe
from ddpsa_actors.learning.layout import flat
from ddpsa_actors.learning.optimizer import Optimizer, OptimizerState

MakeOptimizer = Callable[..., torch.optim.Optimizer]
"""It is called as `make(parameters, lr, **options)`."""


@dataclass
class _Running:
    state: OptimizerState
    parameters: list[nn.Parameter]
    optimizer: torch.optim.Optimizer


@dataclass(frozen=True)
class TorchOptimizer(Optimizer):
    """One torch optimizer lives through the run. The party's state mirrors it, so a resumed run can make it again."""

    make: MakeOptimizer
    options: Mapping[str, Any]
    shapes: Sequence[torch.Size]
    scope: Callable[[int], AbstractContextManager[None]]
    """It gives the run's torch settings for a step of that number."""
    _running: list[_Running] = field(default_factory=list, init=False, repr=False)

    @property
    def name(self) -> str:
        return getattr(self.make, "__name__", None) or type(self.make).__name__

    def require_usable(self, weights: Floats) -> None:
        """Takes a step on a made-up gradient, and another from the saved state, as a resumed run would."""
        state: OptimizerState = {}
        try:
            for _ in range(2):
                self.moved(weights, np.full_like(weights, 0.01), state := dict(state), 1.0)
        except RunError as error:
            raise InputError(str(error)) from error
        self._running.clear()

    def moved(self, weights: Floats, gradient: Floats, state: OptimizerState, part: float) -> Floats:
        steps = state.get("steps", np.zeros(1)) + 1
        try:
            with self.scope(int(steps.item())):
                if not (self._running and self._running[0].state is state):
                    self._running[:] = [self._started(weights, state)]
                new = self._stepped(self._running[0], weights, gradient, part)
                torch.save(self._running[0].optimizer.state_dict(), saved := io.BytesIO())
        except Exception as error:
            raise RunError(self._explained(error)) from error
        state.update(steps=steps, torch=np.frombuffer(saved.getbuffer(), np.uint8))
        return new

    def _started(self, weights: Floats, state: OptimizerState) -> _Running:
        parameters = [nn.Parameter(each.clone()) for each in self._shaped(weights)]
        optimizer = self.make(list(parameters), self.learning_rate, **copy.deepcopy(dict(self.options)))
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"it must return a torch.optim.Optimizer, not {optimizer!r:.80}")
        for group in optimizer.param_groups:
            if self.recipe.schedule:
                group.setdefault("initial_lr", group["lr"])
            if self.recipe.weight_decay is not None and _takes_default_decay(group, optimizer.defaults):
                group["weight_decay"] = self.recipe.weight_decay
        if "torch" in state:
            optimizer.load_state_dict(torch.load(io.BytesIO(state["torch"].tobytes()), weights_only=True))
        return _Running(state, parameters, optimizer)

    def _stepped(self, running: _Running, weights: Floats, gradient: Floats, part: float) -> Floats:
        shaped = zip(running.parameters, self._shaped(weights), self._shaped(gradient), strict=True)
        for parameter, own_weights, own_gradient in shaped:
            parameter.detach().copy_(own_weights)
            parameter.grad = own_gradient
        for group in running.optimizer.param_groups:
            if self.recipe.schedule:
                group["lr"] = group["initial_lr"] * part
            if self.recipe.weight_decay and "weight_decay" not in group:  # It has no decay of its own.
                for parameter in group["params"]:
                    parameter.detach().mul_(1 - self.learning_rate * part * self.recipe.weight_decay)
        running.optimizer.step()
        return flat(each.detach() for each in running.parameters)

    def _shaped(self, vector: Floats) -> list[Tensor]:
        parts = torch.tensor(vector).split([shape.numel() for shape in self.shapes])
        return [each.view(shape) for each, shape in zip(parts, self.shapes, strict=True)]

    def _explained(self, error: Exception) -> str:
        if "closure" in str(error).lower() or "'NoneType' object is not callable" in str(error):
            return (
                f"The optimizer {self.name} needs a closure that computes the loss again. The parameter server has "
                "only the round's noisy sum, so choose an optimizer that steps from one gradient."
            )
        return f"The optimizer {self.name} failed: {describe(error)}"


def _takes_default_decay(group: dict[str, Any], defaults: dict[str, Any]) -> bool:
    """A group's own decay may equal the default, as 0 often does. Torch then shows it only by the order of the keys.

    It appends what a group lacks in the order of the defaults, so a key of the group's own comes too early.
    """
    if "weight_decay" not in group or group["weight_decay"] != defaults.get("weight_decay"):
        return False
    keys, usual = list(group), list(defaults)
    return set(usual[: usual.index("weight_decay")]) <= set(keys[: keys.index("weight_decay")])
