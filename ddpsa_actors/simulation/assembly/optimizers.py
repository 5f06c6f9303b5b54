"""The parameter server's optimizer, whether built in or the user's."""

import math
from collections.abc import Callable, Sequence

import torch

from ddpsa_actors.errors import InputError
from ddpsa_actors.lazy import class_in
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.optimizer import GradientAt, Optimizer, Recipe, Schedule
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.torch_optimizer import TorchOptimizer
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.modes import OPTIMIZERS, is_custom
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Training
from ddpsa_actors.simulation.assembly.mechanisms import named_or_given

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def optimizer_for(
    scenario: Scenario, supplied: Supplied, layout: Layout, penalty: GradientAt | None, fixed: Sequence[slice] = ()
) -> Optimizer:
    training = scenario.training
    is_stepping = scenario.privacy.unit == "client" or scenario.releases_per_round > 1
    # A penalty belongs where the loss's gradient is followed.
    recipe = Recipe(training.weight_decay, _schedule_for(training), None if is_stepping else penalty, fixed)
    if is_custom(training.optimizer):
        return _from_torch(scenario, supplied, layout, recipe)
    mode, options = OPTIMIZERS[training.optimizer], dict(training.optimizer_options or {})
    if "training.momentum" in mode.reads:
        options["momentum"] = training.momentum
    return class_in("learning", mode.home)(training.learning_rate, **options, recipe=recipe)


def _from_torch(scenario: Scenario, supplied: Supplied, layout: Layout, recipe: Recipe) -> Optimizer:
    training, options = scenario.training, scenario.training.optimizer_options or {}
    make = named_or_given(training.optimizer, supplied.optimizer, "training.optimizer", "function")
    if not callable(make):
        raise InputError(
            "optimizer must be a function of (parameters, lr) that returns a torch optimizer, such as "
            f"torch.optim.RMSprop, not {type(make).__name__}. Name a built-in one in training.optimizer."
        )
    if "lr" in options:
        raise InputError("training.optimizer_options cannot hold lr. Set training.learning_rate.")
    if "weight_decay" in options and training.weight_decay is not None:
        raise InputError("training.weight_decay and training.optimizer_options.weight_decay are both set. Keep one.")
    settings, public = TorchSettings(torch.device("cpu"), training.threads), Streams(scenario.seed)
    optimizer = TorchOptimizer(
        training.learning_rate,
        make,
        options,
        [each.shape for each in layout.parameters.values()],
        lambda step: settings.scoped(public.integer(f"torch/optimizer/{step}")),
        recipe=recipe,
    )
    optimizer.require_usable(layout.weights())
    return optimizer


def _schedule_for(training: Training) -> Schedule | None:
    if training.schedule == "constant" and not training.warmup_rounds:
        return None
    return Schedule(_SCHEDULES[training.schedule], training.rounds, training.warmup_rounds)
