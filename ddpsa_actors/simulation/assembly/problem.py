"""The task, the starting model and torch's settings, which with the data make the problem."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.dataset import Dataset, Records
from ddpsa_actors.learning.data.features import Features
from ddpsa_actors.learning.data.labels import class_weights_in, relabelled
from ddpsa_actors.learning.data.records import BYTES_PER_PARAMETER, parts_of, require_memory
from ddpsa_actors.learning.data.splitting import Split
from ddpsa_actors.learning.extractor import Extractor, FeatureStore
from ddpsa_actors.learning.inputs import Fields, answer_with_logits, mapped, take_fields, tensors_of, working_dtype
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.models import Architecture, Cnn, Linear, Mlp, Shape
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.tasks.classification import INDICES, Classification, LabelForm, label_form
from ddpsa_actors.learning.tasks.task import Regression, Task
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.data import dataset_of
from ddpsa_actors.simulation.assembly.mechanisms import algorithm_for
from ddpsa_actors.simulation.assembly.models import custom_loss, custom_model, extracting, extractor_for


def problem_for(
    scenario: Scenario, supplied: Supplied, split: Split, features: Features, store: FeatureStore | None = None
) -> Problem:
    def dataset_with(dtype: DTypeLike, extractor: Extractor | None) -> Dataset:
        extract = extracting(extractor, store, scenario.training.memory_gb) if extractor else None
        return dataset_of(scenario, split, features, dtype, extract)

    return problem_on(dataset_with, scenario, supplied)


def problem_on(
    dataset_with: Callable[[DTypeLike, Extractor | None], Dataset], scenario: Scenario, supplied: Supplied
) -> Problem:
    state = torch_settings_for(scenario)
    if not (supplied.penalty is None or callable(supplied.penalty)):
        raise InputError(f"penalty must be a function of the model, not {type(supplied.penalty).__name__}.")
    with state.scoped():
        own, extractor = custom_model(scenario, supplied), extractor_for(scenario, state)
        dataset = dataset_with(
            np.float32 if own is None or working_dtype(own) == torch.float32 else np.float64, extractor
        )
        model, record_shape = (own, None) if own is not None else _new_model(scenario, dataset)
        task = task_for(scenario, custom_loss(scenario, supplied), dataset.features.target)
        is_recurrent = any(isinstance(each, nn.RNNBase) for each in model.modules())
        state = replace(state, default_dtype=torch.get_default_dtype(), uses_cudnn=not is_recurrent)
        if parts_of(dataset.train.x):
            take_fields(model)
        problem = Problem(dataset, model.to(state.device), task, state, record_shape, supplied.penalty, extractor)
        if own is not None and _is_read_at_logits(problem):
            answer_with_logits(model)
        problem = _in_a_type_that_works(problem)
        if own is not None:
            _require_fitting_records(problem)
    problem = with_labels_and_weights(problem, scenario)
    return replace(problem, personal=_freeze_personal(problem.model, scenario, supplied))


def _freeze_personal(model: nn.Module, scenario: Scenario, supplied: Supplied) -> tuple[str, ...]:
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


def at_base_rates(model: nn.Module, outputs: Floats) -> None:
    """Lets a built-in model start by giving every row these outputs, which a noisy run could take long to reach."""
    last = [each for each in model.modules() if isinstance(each, nn.Linear)][-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias.copy_(torch.from_numpy(outputs))


def starting_model(scenario: Scenario, supplied: Supplied, dataset: Dataset) -> nn.Module:
    with TorchSettings(torch.device("cpu")).scoped():
        own = custom_model(scenario, supplied)
        _freeze_personal(model := _new_model(scenario, dataset)[0] if own is None else own, scenario, supplied)
        return model


def torch_settings_for(scenario: Scenario) -> TorchSettings:
    if scenario.training.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f'training.device is "cuda", but torch {torch.__version__} finds no CUDA device.')
    return TorchSettings(torch.device(scenario.training.device), scenario.training.threads)


def _new_model(scenario: Scenario, dataset: Dataset) -> tuple[nn.Module, Shape]:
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
        require_memory(f"A model of {count:,} parameters", BYTES_PER_PARAMETER * count, scenario.training.memory_gb)
        return architecture.build(shape, outputs), shape
    except RuntimeError as error:
        raise InputError(f"The model is too large for this machine; see model.hidden. Torch says: {error}") from None


def _is_read_at_logits(problem: Problem) -> bool:
    """Says whether the model answers with an object that has `logits`, and the loss cannot take that whole."""
    has_logits = False
    for x, y in problem.public_records():
        with torch.no_grad(), suppress(Exception):  # A failure of the model is met, and named, by a client.
            has_logits = hasattr(outputs := problem.outputs_on(x.clone()), "logits")
            if has_logits and problem.task.custom_loss is not None:
                copy.deepcopy(problem.loss)(outputs, y)
                return False
            return has_logits
    return has_logits


def _in_a_type_that_works(problem: Problem) -> Problem:
    """A model written for a default type of float64 may make tensors that it cannot use under float32."""
    if Layout(problem.model).dtype != torch.float64:
        return problem
    for dtype, (x, y) in product((problem.torch_settings.default_dtype, torch.float64), problem.public_records()):
        state = replace(problem.torch_settings, default_dtype=dtype)
        with state.scoped(), suppress(Exception):  # Any other failure is met, and named, by a client.
            copy.deepcopy(problem.loss)(problem.outputs_on(x.clone()), y)
            return replace(problem, torch_settings=state)
    return problem


def _require_fitting_records(problem: Problem) -> None:
    """Whole numbers keep their type, since they may be tokens. A model that needs another form gets a message."""
    x, _ = problem.tensors(Records(*(np.zeros_like(array[:1]) for array in problem.dataset.train)))

    def takes(records: Any) -> bool:
        with suppress(Exception):
            problem.outputs_on(records)
            return True
        return False

    if any(takes(records.clone()) for records, _ in problem.public_records(only_warns=True)):
        return
    if isinstance(x, torch.Tensor) and takes(defaultdict(x.clone)):
        raise InputError(
            "The model's forward takes a dict, and gets a tensor, since a record has just one input. To keep the dict, "
            'let the dataset return ({"name": x}, y).'
        )
    if isinstance(x, Fields):
        _require_known_keys(problem, x)
    whole = [each.dtype for each in tensors_of(x) if not each.is_floating_point()]
    for dtype, advice in (
        (working_dtype(problem.model), "fractions. Convert them, as with x.float(), or x / 255 for images"),
        (torch.int64, "int64. Convert them with x.long()"),
    ):
        if whole and takes(mapped(partial(_converted, whole[0], dtype), x)):
            raise InputError(f"The records hold whole numbers of type {whole[0]}, and the model needs {advice}.")


def _require_known_keys(problem: Problem, x: Fields) -> None:
    try:
        problem.outputs_on(x)
    except KeyError as error:
        raise InputError(
            f"The model's forward asks for the key {error}, and a record has the inputs {list(x.named)}. The target is "
            "not among them, and a dict that is a record's only input arrives by itself."
        ) from error
    except Exception:  # A client meets any other failure, and names it.
        return


def _converted(old: torch.dtype, new: torch.dtype, values: torch.Tensor) -> torch.Tensor:
    return values.to(new) if values.dtype == old else values


def task_for(scenario: Scenario, loss: Loss | None, target: tuple[float, float] | None = None) -> Task[Any]:
    if loss is not None and not callable(loss):
        raise InputError(f"loss must be a function of outputs and targets, not {type(loss).__name__}.")
    return Classification(loss) if scenario.data.has_classes else Regression(loss, target)


def with_labels_and_weights(problem: Problem, scenario: Scenario) -> Problem:
    settings, dataset, loss = scenario.data, problem.dataset, problem.task.custom_loss
    if not settings.has_classes or (loss is None and not settings.class_weights):
        return problem
    form, weights = INDICES if loss is None else _label_form(problem, loss), None
    if settings.class_weights:
        if loss is not None and math.prod(dataset.train.y.shape[1:]) > 1:
            raise InputError(
                "With your own loss, data.class_weights needs one label per record. Weigh them in the loss."
            )
        weights = class_weights_in(settings, dataset.classes)
    if form.labels:
        splits: dict[str, Any] = {name: getattr(dataset, name) for name in ("train", "validation", "test")}
        splits = {name: Records(x, relabelled(y, form.labels)) for name, (x, y) in splits.items()}
        dataset = replace(dataset, classes=form.classes or dataset.classes, **splits)
    return replace(problem, dataset=dataset, task=Classification(loss, form, weights))


def _label_form(problem: Problem, loss: Loss) -> LabelForm:
    x, y = problem.tensors(Records(*(np.zeros_like(array[[0, 0]]) for array in problem.dataset.train)))
    with (
        problem.torch_settings.scoped(),
        torch.no_grad(),
        suppress(Exception),
    ):  # A client meets any failure, and names it.
        return label_form(loss, problem.outputs_on(x), y, problem.dataset.classes)
    return INDICES
