"""The parameter server's optimizers: built-in ones on a flat NumPy vector, with torch's rules, and any of torch's."""

import copy
import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError, RunError, describe

OptimizerState = dict[str, Floats]
GradientAt = Callable[[Floats], Floats]
MakeOptimizer = Callable[..., torch.optim.Optimizer]
"""It is called as `make(parameters, lr, **options)`."""


@dataclass(frozen=True)
class Schedule:
    shape: Callable[[float], float]
    """It maps the share of the rounds after the warm-up that is over to a share of the full rate."""
    rounds: int
    warmup_rounds: int

    def part_in(self, round: int) -> float:
        if round <= self.warmup_rounds:
            return round / self.warmup_rounds
        return self.shape((round - 1 - self.warmup_rounds) / (self.rounds - self.warmup_rounds))


@dataclass(frozen=True)
class Recipe:
    """This is what goes into a step besides the released gradient. All of it is public."""

    weight_decay: float | None = None
    schedule: Schedule | None = None
    penalty: GradientAt | None = None


@dataclass(frozen=True)
class Optimizer(ABC):
    learning_rate: float
    recipe: Recipe = field(default=Recipe(), kw_only=True)

    def step(self, weights: Floats, gradient: Floats, state: OptimizerState, round: int | None = None) -> Floats:
        """Returns new weights, since messages in flight still hold the old ones. Updates `state`.

        Without a round, a schedule follows the number of steps.
        """
        part, schedule, penalty = 1.0, self.recipe.schedule, self.recipe.penalty
        if schedule and round is None:
            state["scheduled"] = state.get("scheduled", 0) + np.ones(1)
            round = int(state["scheduled"].item())
        if schedule and round:
            part = schedule.part_in(round)
        with np.errstate(all="ignore"):  # A run may diverge; its metrics then say so.
            gradient = gradient.astype(weights.dtype)
            return self.moved(weights, gradient + penalty(weights) if penalty else gradient, state, part)

    @abstractmethod
    def moved(self, weights: Floats, gradient: Floats, state: OptimizerState, part: float) -> Floats:
        """Returns the weights after one step, at that part of the full learning rate."""


class FlatOptimizer(Optimizer):
    """It steps against a direction that it works out coordinate by coordinate."""

    def moved(self, weights: Floats, gradient: Floats, state: OptimizerState, part: float) -> Floats:
        return weights - self.learning_rate * part * self.direction(weights, gradient, state)

    @abstractmethod
    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats: ...

    def _with_decay(self, direction: Floats, weights: Floats) -> Floats:
        return direction + self.recipe.weight_decay * weights if self.recipe.weight_decay else direction


@dataclass(frozen=True)
class Sgd(FlatOptimizer):
    momentum: float

    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
        gradient = self._with_decay(gradient, weights)
        if self.momentum:
            gradient = state["velocity"] = self.momentum * state.get("velocity", 0) + gradient
        return gradient


@dataclass(frozen=True)
class Adam(FlatOptimizer):
    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8

    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
        mean_decay, square_decay = self.betas
        state["steps"] = state.get("steps", 0) + np.ones(1)
        state["mean"] = mean_decay * state.get("mean", 0) + (1 - mean_decay) * gradient
        state["square"] = square_decay * state.get("square", 0) + (1 - square_decay) * gradient * gradient
        steps = state["steps"].item()
        deviation = np.sqrt(state["square"]) / math.sqrt(1 - square_decay**steps) + self.eps
        return self._with_decay(state["mean"] / deviation / (1 - mean_decay**steps), weights)


@dataclass(frozen=True)
class Adagrad(FlatOptimizer):
    """This is FedAdagrad, from Algorithm 2 of Reddi et al., arXiv 2003.00295. `eps` is their tau.

    As there, the second moment starts at tau squared, and neither moment is corrected for its start.
    """

    betas: Sequence[float] = (0.0, 0.0)
    eps: float = 1e-3

    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
        state["mean"] = self.betas[0] * state.get("mean", 0) + (1 - self.betas[0]) * gradient
        square = state["square"] if "square" in state else np.full_like(gradient, self.eps**2)
        state["square"] = self.next_square(square, gradient * gradient)
        return self._with_decay(state["mean"] / (np.sqrt(state["square"]) + self.eps), weights)

    def next_square(self, square: Floats, of_gradient: Floats) -> Floats:
        return square + of_gradient


@dataclass(frozen=True)
class Yogi(Adagrad):
    """This is FedYogi, from the same algorithm. Its second moment can fall as well as rise."""

    betas: Sequence[float] = (0.9, 0.99)

    def next_square(self, square: Floats, of_gradient: Floats) -> Floats:
        return square - (1 - self.betas[1]) * of_gradient * np.sign(square - of_gradient)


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
        parameters = [nn.Parameter(each.clone()) for each in self._shaped(torch.tensor(weights))]
        optimizer = self.make(list(parameters), self.learning_rate, **copy.deepcopy(dict(self.options)))
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"it must return a torch.optim.Optimizer, not {optimizer!r:.80}")
        for group in optimizer.param_groups:
            if self.recipe.schedule:
                group.setdefault("initial_lr", group["lr"])
            if self.recipe.weight_decay is not None and "weight_decay" in group:
                group["weight_decay"] = self.recipe.weight_decay
        if "torch" in state:
            optimizer.load_state_dict(torch.load(io.BytesIO(state["torch"].tobytes()), weights_only=True))
        return _Running(state, parameters, optimizer)

    def _stepped(self, running: _Running, weights: Floats, gradient: Floats, part: float) -> Floats:
        shaped = zip(
            running.parameters, self._shaped(torch.tensor(weights)), self._shaped(torch.tensor(gradient)), strict=True
        )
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
        return torch.cat([each.detach().reshape(-1) for each in running.parameters]).numpy()

    def _shaped(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([shape.numel() for shape in self.shapes])
        return [each.view(shape) for each, shape in zip(parts, self.shapes, strict=True)]

    def _explained(self, error: Exception) -> str:
        if "closure" in str(error).lower() or "'NoneType' object is not callable" in str(error):
            return (
                f"The optimizer {self.name} needs a closure that computes the loss again. The parameter server has "
                "only the round's noisy sum, so choose an optimizer that steps from one gradient."
            )
        return f"The optimizer {self.name} failed: {describe(error)}"
