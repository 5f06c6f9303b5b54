"""Checks a user's model and loss for what cannot train, or would silently train to other weights than meant."""

import copy
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.dataset import Records
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import Fields, as_input, mapped, tensors_of, working_dtype
from ddpsa_actors.learning.isolation.loss import Comparison, comparison_in
from ddpsa_actors.learning.isolation.model import is_stock
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.torch_settings import seed_torch

_MOST_RECORDS, _FEWEST_RECORDS, _MOST_VALUES = 24, 3, 1 << 20


def require_fitting_records(problem: Problem) -> None:
    """Refuses records in a form that the model cannot take. Whole numbers keep their type, as they may be tokens."""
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


def about_model(problem: Problem, engine: GradientEngine, given: nn.Module | None) -> list[str]:
    """Returns warnings about a model that behaves otherwise here than in a plain torch loop."""
    warnings = []
    if obstacle := engine.strategy.obstacle:
        warnings.append(
            f"The model cannot run under torch.vmap, because of {obstacle}. So a loop gives it the records, which is "
            "as safe but slower."
        )
    if changed := [name for name, each in engine.model.named_buffers() if id(each) in engine.isolated.rewritten]:
        warnings.append(
            f"The model changes its buffer {changed[0]!r} as it runs. Every record starts from the model as it was "
            "given, so that buffer keeps its first value, in the trained model too."
        )
    if hooked := [
        name for name, each in (given.named_parameters() if given is not None else ()) if each._backward_hooks
    ]:
        warnings.append(
            f"The hook on the parameter {hooked[0]!r} has no effect, since the run trains a copy of the model. To mask "
            "a weight, use torch.nn.utils.prune."
        )
    if problem.record_shape is None and _mixes_records(problem):
        warnings.append(
            "The model's answer for a record depends on the rest of its batch. Here it gets batches of one record, in "
            "training, evaluation and `predict`, so call it that way too. If that is not meant, look for a statistic "
            "over dimension 0, or a recurrent or attention layer without batch_first=True."
        )
    return warnings


def _mixes_records(problem: Problem) -> bool:
    for x, _ in problem.public_records(_FEWEST_RECORDS, only_warns=True):
        if is_stock(problem.model, x.ndim if isinstance(x, Tensor) else 0):
            return False
        with suppress(Exception):  # It may take other records.
            answers = []
            for seed, records in enumerate((x, x, x[-1:])):
                seed_torch(seed, x.device)
                answers.append(tree_leaves(problem.outputs_on(records.clone()))[0])
            batch, again, alone = answers
            tolerance = torch.finfo(batch.dtype).eps ** 0.5 * float(batch.abs().max())
            is_alike = torch.allclose(batch[-1:].flatten(), alone.flatten(), 0, tolerance, equal_nan=True)
            return len(batch) == len(x) and torch.equal(batch, again) and not is_alike
    return False


def checked_loss(problem: Problem) -> list[str]:
    """Refuses a loss that has no per-record gradient, and returns warnings about one that may not train as meant."""
    if problem.task.custom_loss is None:
        return []
    with problem.torch_settings.scoped():
        for x, y in problem.public_records(only_warns=True):
            try:
                output = problem.outputs_on(x.clone())
            except Exception:  # It may take other records. A client meets any real failure, and names it.
                continue
            return _about_comparisons(problem, output) + _about_parameters(problem, output, y)
    return []


def _about_comparisons(problem: Problem, output: Any) -> list[str]:
    """Training targets may refuse the run and do nothing else, so the warning rests on held-out ones."""
    dataset = problem.dataset
    if _comparison_on(dataset.train.y, problem, output) is Comparison.WHOLLY:
        raise InputError(
            "The loss has a gradient on a batch and none on a single record, so it compares records with each other, "
            "as a Cox partial likelihood, a ranking loss or a contrastive loss does. It has no per-record gradient to "
            "clip, and nothing would train. For survival, use a likelihood that is a sum over records, such as a "
            "discrete-time hazard, or an exponential or Weibull model."
        )
    if _comparison_on(np.concatenate([dataset.validation.y, dataset.test.y]), problem, output) is Comparison.NONE:
        return []
    return [
        "The loss seems to compare the records of a batch, as a Dice score over the whole batch does, or a mean that "
        "is divided by its weights. Here it gets "
        "each record alone, so the model trains toward other weights than in a plain torch loop."
    ]


def _comparison_on(targets: Array, problem: Problem, output: Any) -> Comparison:
    values = sum(each.numel() for each in tree_leaves(output) if isinstance(each, Tensor))
    count = max(_FEWEST_RECORDS, min(_MOST_RECORDS, _MOST_VALUES // max(1, values)))
    with suppress(Exception):  # Made-up outputs may be none that the loss can take.
        y = as_input(targets[_varied_rows(targets)[:count]], problem.model, problem.device)
        return comparison_in(copy.deepcopy(problem.task.custom_loss or problem.loss), output, y)
    return Comparison.NONE


def _varied_rows(targets: Array) -> list[int]:
    """The extremes come first, so that a rare event is among the rows."""
    columns = targets.reshape(len(targets), -1)[:, :2]
    spread = np.linspace(0, len(targets) - 1, _MOST_RECORDS).astype(int)
    return list(dict.fromkeys(np.concatenate([columns.argmax(0), columns.argmin(0), spread]).tolist()))


def _about_parameters(problem: Problem, output: Any, y: Tensor) -> list[str]:
    """A loss that has a gradient when its outputs have none reads parameters, which cannot be those of our copy."""
    with suppress(Exception):  # A client meets any failure, and names it.
        if copy.deepcopy(problem.loss)(output, y).requires_grad:
            return [
                "The loss reads parameters that it is not given, and that part has no effect: the run trains a copy "
                "of the model. Pass a term on the model's parameters as penalty=fn(model)."
            ]
    return []
