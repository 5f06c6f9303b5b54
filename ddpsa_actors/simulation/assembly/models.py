"""The model, the loss and the optimizer of a run, whether built in, handed over, or built by a scenario's code."""

import hashlib
import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.lazy import class_in
from ddpsa_actors.learning.data.dataset import Dataset, Extract
from ddpsa_actors.learning.data.records import Array, parts_of
from ddpsa_actors.learning.extractor import Extractor
from ddpsa_actors.learning.layout import Layout, copy_of
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.models import Architecture, Cnn, Linear, Mlp, Shape
from ddpsa_actors.learning.optimizer import GradientAt, Optimizer, Recipe, Schedule
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.tasks.classification import Classification
from ddpsa_actors.learning.tasks.task import Regression, Task
from ddpsa_actors.learning.torch_optimizer import TorchOptimizer
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.modes import OPTIMIZERS, is_custom
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Training
from ddpsa_actors.scenario.user_code import imported_neighbours, load_reference, named_or_given, source_file
from ddpsa_actors.simulation.assembly.mechanisms import algorithm_for
from ddpsa_actors.simulation.assembly.memory import require_memory_for_model

# A factory's file runs once in a process, and may choose torch's default type as it does.
_DEFAULT_DTYPE_OF: WeakKeyDictionary[Any, torch.dtype] = WeakKeyDictionary()


def starting_model(scenario: Scenario, supplied: Supplied, dataset: Dataset) -> nn.Module:
    with TorchSettings(torch.device("cpu")).scoped():
        own = custom_model(scenario, supplied)
        model = model_for_records(scenario, dataset)[0] if own is None else own
        freeze_personal(model, scenario, supplied)
        return model


def model_for_records(scenario: Scenario, dataset: Dataset) -> tuple[nn.Module, Shape]:
    if parts := parts_of(dataset.train.x):
        raise InputError(f"A built-in model takes one tensor, not {list(parts)}. Give your own, or set model.features.")
    return built_in_model(scenario, dataset.train.x.shape[1:], task_for(scenario, None).output_width(dataset))


def built_in_model(scenario: Scenario, record_shape: Shape, outputs: int) -> tuple[nn.Module, Shape]:
    """Returns a model whose starting weights depend on the seed alone, and the shape in which it wants a record."""
    architectures: dict[str, Architecture] = {
        "linear": Linear(),
        "additive": Linear(),
        "mlp": Mlp(scenario.model.hidden),
        "cnn": Cnn(),
    }
    architecture = architectures[scenario.model.kind]
    shape = architecture.input_shape(record_shape)
    torch.default_generator.manual_seed(Streams(scenario.seed).integer("model"))
    try:
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in architecture.build(shape, outputs).parameters())
        require_memory_for_model(scenario, count)
        return architecture.build(shape, outputs), shape
    except RuntimeError as error:
        raise InputError(f"The model is too large for this machine; see model.hidden. Torch says: {error}") from None


def at_base_rates(model: nn.Module, outputs: Floats) -> None:
    """Lets a built-in model start by giving every row these outputs, which a noisy run could take long to reach."""
    last = [each for each in model.modules() if isinstance(each, nn.Linear)][-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias.copy_(torch.from_numpy(outputs))


def freeze_personal(model: nn.Module, scenario: Scenario, supplied: Supplied) -> tuple[str, ...]:
    """Returns every name of the personal parameters. One that is tied is personal if any of its names is."""
    if (algorithm := algorithm_for(scenario, supplied)) is None:
        return ()
    trainable = {name: each for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    for pattern in scenario.model.personal or ():
        if not any(fnmatchcase(name, pattern) for name in trainable):
            raise InputError(f"model.personal: {pattern!r} matches none of the parameters {', '.join(trainable):.400}.")
    for name in filter(algorithm.is_personal, trainable):
        trainable[name].requires_grad_(False)
    if not any(each.requires_grad for each in trainable.values()):
        raise InputError("Every trainable parameter is personal, so the clients have nothing to train together.")
    return tuple(name for name, each in trainable.items() if not each.requires_grad)


def custom_model(scenario: Scenario, supplied: Supplied) -> nn.Module | None:
    """Returns a copy of the caller's model or the factory's, or None if the model is built in."""
    model, factory = supplied.model, scenario.model.factory
    if model is None and factory:
        model = _from_factory(factory, "model.factory", Streams(scenario.seed).integer("model"))
    if model is None:
        return None
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    Layout(model)  # Refuses parameters that cannot be trained.
    return _copied(model, "The model")


def task_for(scenario: Scenario, loss: Loss | None, target: tuple[float, float] | None = None) -> Task[Any]:
    if loss is not None and not callable(loss):
        raise InputError(f"loss must be a function of outputs and targets, not {type(loss).__name__}.")
    return Classification(loss) if scenario.data.has_classes else Regression(loss, target)


def custom_loss(scenario: Scenario, supplied: Supplied) -> Loss | None:
    if supplied.loss is not None or scenario.model.loss is None:
        return supplied.loss
    loss = load_reference(scenario.model.loss, "model.loss")
    if isinstance(loss, type) or not callable(loss):
        raise InputError(
            f"model.loss: {scenario.model.loss} must be a function of outputs and targets, or a loss module's instance."
        )
    return loss


def _from_factory(reference: str, key: str, seed: int) -> nn.Module:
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


def _copied(model: nn.Module, what: str) -> nn.Module:
    try:
        return copy_of(model)
    except Exception as error:
        raise InputError(f"{what} cannot be copied with copy.deepcopy: {describe(error)}") from error


def extractor_for(scenario: Scenario, state: TorchSettings) -> Extractor | None:
    if (reference := scenario.model.features) is None:
        return None
    with state.scoped():
        module = _from_factory(reference, "model.features", Streams(scenario.seed).integer("model/features"))
        files = source_file(reference), *sorted(imported_neighbours(source_file(reference)))
        code = hashlib.sha256(b"".join(each.read_bytes() for each in files) + reference.rpartition(":")[2].encode())
        return Extractor(_copied(module, "model.features"), state, code.hexdigest())


def as_if_extracting(scenario: Scenario) -> Extract:
    """Returns an extraction that gives zeros of the right shape, for a caller that only counts."""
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
