"""Checks a user's model and loss for what would train to other weights than meant, without an error."""

import copy
import math
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.datasets import is_dataset
from ddpsa_actors.learning.data.from_python import is_frame
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import as_input
from ddpsa_actors.learning.isolation.loss import Comparison, comparison_in
from ddpsa_actors.learning.isolation.stock import is_stock
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.reachable import closures, items, named_globals, reachable
from ddpsa_actors.learning.torch_settings import seed_torch

_MOST_RECORDS, _FEWEST_RECORDS, _MOST_VALUES = 24, 3, 1 << 20
_MOST_ITEMS_SEARCHED, _FEWEST_ROWS = 10_000, 8


def refuse_held_records(problem: Problem, data: object) -> None:
    """Refuses a user's code that has the training records at hand, since what it reads there is never clipped."""
    code = {"penalty": problem.penalty, "loss": problem.task.custom_loss}
    held = {name: reachable(each, items, closures, named_globals) for name, each in code.items() if each is not None}
    held |= {"model": reachable(problem.model, items, closures)} if problem.record_shape is None else {}
    if not (held and (given := _holders_of_records(data))):
        return
    for name, values in held.items():
        for value in (each for each in values if _may_hold_records(each)):
            if any(_has_records_of(value, each) for each in given):
                raise InputError(
                    f"The {name} holds the training records, in an attribute, in its closure or in a global that it "
                    "names. What it reads there would get past the clipping and the noise, so no epsilon would hold. "
                    "If it only needs a size, give it that as a plain number."
                )


def _may_hold_records(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) or is_frame(value) or is_dataset(value)


def _holders_of_records(data: object) -> list[Any]:
    """Returns the datasets and the tables, and the arrays in them that have a row for each record."""
    found = list(filter(_may_hold_records, reachable(data, partial(items, most=_MOST_ITEMS_SEARCHED))))
    arrays = [each for each in found if isinstance(each, Tensor | np.ndarray) and each.ndim]
    if tables := list(filter(is_frame, found)):
        columns = (each for table in tables for _, each in table.select_dtypes("number").items())
        return [*tables, *(each.to_numpy(float, na_value=np.nan) for each in columns)]
    datasets = list(filter(is_dataset, found))
    # A dataset may also hold a few public numbers, such as the mean of its channels.
    return datasets + [each for each in arrays if not datasets or len(each) >= _FEWEST_ROWS]


def _has_records_of(value: Any, given: Any) -> bool:
    """Says whether it is the same object, a part of the same memory, or a copy in any type."""
    if value is given or not all(isinstance(each, Tensor | np.ndarray) for each in (value, given)):
        return value is given
    with suppress(TypeError, RuntimeError, ValueError):  # It may be no array of plain numbers.
        is_copy = math.prod(value.shape) == math.prod(given.shape) >= _FEWEST_ROWS
        if not is_copy and any(isinstance(each, Tensor) and not each.is_cpu for each in (value, given)):
            return value.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()
        mine, theirs = (each.numpy(force=True) if isinstance(each, Tensor) else each for each in (value, given))
        if is_copy and np.nanmin(theirs) < np.nanmax(theirs):
            mine, theirs = mine.ravel(), theirs.ravel()
            return np.may_share_memory(mine, theirs) or np.allclose(mine, theirs, 1e-6, 0, equal_nan=True)
        return np.may_share_memory(mine, theirs)
    return False


def about_model(problem: Problem, engine: GradientEngine) -> list[str]:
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
    if problem.record_shape is None and _mixes_records(problem):
        warnings.append(
            "The model's answer for a record depends on the rest of its batch. Here it gets batches of one record, in "
            "training, evaluation and `predict`, so call it that way too. If that is not meant, look for a statistic "
            "over dimension 0, or a recurrent or attention layer without batch_first=True."
        )
    return warnings


def _mixes_records(problem: Problem) -> bool:
    for x, _ in problem.public_records(_FEWEST_RECORDS):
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
        for x, y in problem.public_records():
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
        "The loss seems to compare the records of a batch, as a Dice score over the whole batch does. Here it gets "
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
