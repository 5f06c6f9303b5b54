"""Refuses a user's code that has the training records at hand, since what it reads there is never clipped."""

from collections.abc import Iterator, Sized
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.dataset_reader import is_dataset
from ddpsa_actors.learning.data.from_python import is_frame
from ddpsa_actors.learning.data.records import Array, parts_of
from ddpsa_actors.learning.data.repeats import row_hashes
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.reachable import closures, items, named_globals, reachable

_MOST_ITEMS_SEARCHED, _FEWEST_ROWS = 10_000, 8
_MOSTLY = 0.9


def refuse_held_records(problem: Problem, data: object) -> None:
    """`data` is what the caller passed as the training data, if anything."""
    code = {"penalty": problem.penalty, "loss": problem.task.custom_loss}
    held = {name: reachable(each, items, closures, named_globals) for name, each in code.items() if each is not None}
    held |= {"model": reachable(problem.model, items, closures)} if problem.record_shape is None else {}
    if not held:
        return
    given = list(reachable(data, partial(items, most=_MOST_ITEMS_SEARCHED)))
    holders = {id(each) for each in given if is_frame(each) or is_dataset(each)}
    x, y = problem.dataset.train
    records = [*(parts_of(x).values() or [x]), y, *_with_a_row_for_each_record(given)]
    for name, values in held.items():
        for value in values:
            if id(value) in holders or any(_overlap(own, each) for own in _arrays_in(value) for each in records):
                raise InputError(
                    f"The {name} holds the training records, in an attribute, in its closure or in a global that it "
                    "names. What it reads there would get past the clipping and the noise, so no epsilon would hold. "
                    "If it only needs a size, give it that as a plain number."
                )


def _with_a_row_for_each_record(given: list[Any]) -> Iterator[Array]:
    """A dataset may also hold public arrays, such as weights of classes. Their length tells them apart."""
    lengths = set()
    for dataset in (each for each in given if is_dataset(each) and isinstance(each, Sized)):
        with suppress(TypeError, NotImplementedError):
            lengths.add(len(dataset))
    yield from (array for each in given for array in _arrays_in(each) if not lengths or len(array) in lengths)


def _arrays_in(value: Any) -> Iterator[Array]:
    if is_frame(value):
        yield from (each.to_numpy(float, na_value=np.nan) for _, each in value.select_dtypes("number").items())
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim and value.size:
        yield value
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        with suppress(TypeError, RuntimeError):  # NumPy lacks its type.
            yield from _arrays_in(value.numpy(force=True))


def _overlap(held: Array, records: Array) -> bool:
    """Says whether one array has some of the other's memory, one of its columns at any scale, or many of its rows."""
    if np.may_share_memory(held, records):
        return True
    if min(len(held), len(records)) < _FEWEST_ROWS:
        return False
    if records[0].size == 1:
        return len(held) == len(records) and _has_column(held.reshape(len(held), -1), records.ravel())
    if held[0].size != records[0].size:
        return False
    mine, theirs = (each.reshape(len(each), -1) for each in (held, records))
    if np.isin(mine[:, -1].astype(np.float32), theirs[:, -1].astype(np.float32)).sum() < _FEWEST_ROWS:
        return False
    own, real = (np.unique(row_hashes([each])) for each in (mine, theirs))
    is_telling = len(real) > _MOSTLY * len(theirs)  # Where rows repeat, public ones are equal to some by chance.
    is_copy = mine.shape == theirs.shape and np.array_equal(mine, theirs)
    return len(real) > 1 and (is_copy or (is_telling and np.isin(own, real).sum() >= _FEWEST_ROWS))


def _has_column(table: Array, column: Array) -> bool:
    if (np.diff(column.astype(float)) >= 0).all():  # Running numbers and sorted labels resemble many an array.
        return False
    with np.errstate(all="ignore"):
        mine, theirs = (np.nan_to_num(each - np.nanmean(each, axis=0)) for each in (table.astype(float), column * 1.0))
        cosines = theirs @ mine / (np.linalg.norm(theirs) * np.linalg.norm(mine, axis=0))
    return bool((np.abs(cosines) > 1 - 1e-9).any())
