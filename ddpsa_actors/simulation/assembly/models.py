"""The modules and the optimizer of a run, whether built in, handed over, or built by a scenario's code."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.lazy import class_in
from ddpsa_actors.learning.data.dataset import Extract
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.extractor import Extractor, FeatureStore
from ddpsa_actors.learning.layout import Layout, copy_of
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.optimizer import GradientAt, Optimizer, Recipe, Schedule
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.torch_optimizer import TorchOptimizer
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.modes import OPTIMIZERS, is_custom
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Training
from ddpsa_actors.scenario.user_code import imported_neighbours, load_reference, source_file
from ddpsa_actors.simulation.assembly.mechanisms import named_or_given

# A factory's file runs once in a process, and may choose torch's default type as it does.
_DEFAULT_DTYPE_OF: WeakKeyDictionary[Any, torch.dtype] = WeakKeyDictionary()


def custom_model(scenario: Scenario, supplied: Supplied) -> nn.Module | None:
    """Returns a copy of the caller's or the factory's."""
    model, factory = supplied.model, scenario.model.factory
    if model is None and factory:
        model = from_factory(factory, "model.factory", Streams(scenario.seed).integer("model"))
    if model is None:
        return None
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    Layout(model)  # Refuses parameters that cannot be trained.
    return copied(model, "The model")


def custom_loss(scenario: Scenario, supplied: Supplied) -> Loss | None:
    if supplied.loss is not None or scenario.model.loss is None:
        return supplied.loss
    loss = load_reference(scenario.model.loss, "model.loss")
    if isinstance(loss, type) or not callable(loss):
        raise InputError(
            f"model.loss: {scenario.model.loss} must be a function of outputs and targets, or a loss module's instance."
        )
    return loss


def from_factory(reference: str, key: str, seed: int) -> nn.Module:
    factory = load_reference(reference, key)
    torch.default_generator.manual_seed(seed)
    try:
        torch.set_default_dtype(_DEFAULT_DTYPE_OF.setdefault(factory, torch.get_default_dtype()))
        model = factory()
    except Exception as error:
        raise InputError(f"{key}: {reference} failed with {describe(error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{key} must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def copied(model: nn.Module, what: str) -> nn.Module:
    try:
        return copy_of(model)
    except Exception as error:
        raise InputError(f"{what} cannot be copied with copy.deepcopy: {describe(error)}") from error


def extractor_for(scenario: Scenario, state: TorchSettings) -> Extractor | None:
    if (reference := scenario.model.features) is None:
        return None
    with state.scoped():
        module = from_factory(reference, "model.features", Streams(scenario.seed).integer("model/features"))
        files = source_file(reference), *sorted(imported_neighbours(source_file(reference)))
        code = hashlib.sha256(b"".join(each.read_bytes() for each in files) + reference.rpartition(":")[2].encode())
        return Extractor(copied(module, "model.features"), state, code.hexdigest())


def extracting(extractor: Extractor, store: FeatureStore | None, memory_gb: float) -> Extract:
    return lambda x: extractor.of_all(x, store, memory_gb).__getitem__


def as_if_extracting(scenario: Scenario) -> Extract:
    """Zeros of the right shape, for a caller that only counts."""
    extractor = extractor_for(scenario, TorchSettings(torch.device("cpu")))
    assert extractor is not None

    def extract(x: Array) -> Callable[[Ints], Array]:
        (one,) = extractor.of_some(x[:1])
        return lambda rows: np.zeros((len(rows), *one.shape), one.dtype)

    return extract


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
