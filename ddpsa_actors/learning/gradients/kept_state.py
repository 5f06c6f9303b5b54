"""Refuses a model that keeps anything of the records that it has seen, wherever it keeps it."""

import copy
import hashlib
import logging
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.source_records import Array
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.torch_state import seed_torch

Marks = dict[str, tuple[bool, str]]
"""By the path to each value that a model holds: whether it is an array, and a hash of it."""

_NUMBERS = bool, int, float, complex, str, bytes, np.generic
_CODE = types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type, logging.Logger


def refuse_kept_state(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> None:
    """A count of calls, or a table that is built on first use, is the same for any records, and is allowed."""
    first = copy.deepcopy(model)
    before = _marks_of(first)
    after = _after_passes(first, loss, x, y)
    if after == before:
        return
    for name, _ in first.named_buffers():
        if (path := _path_of_buffer(name)) in before and before[path] != after.get(path):
            raise _refusal(f"changes its buffer {name!r} as it runs")
    again = _after_passes(copy.deepcopy(model), loss, x, y)
    other = _after_passes(copy.deepcopy(model), loss, _other(x), _other(y))
    for path, mark in other.items():
        is_array, _ = mark
        if mark != after.get(path) and (is_array or again.get(path) == after.get(path)):
            raise _refusal(f"keeps something of its records in {_readable(path)!r}")


def _refusal(habit: str) -> InputError:
    return InputError(
        f"The model {habit}. That state would carry records past the noise and between clients; "
        "make the forward pass stateless."
    )


def _other(records: Tensor) -> Tensor:
    """Records that differ in their order and in their sum, and that the model can take as well."""
    shifted = torch.cat([records[2:].flip(0), records[2:4]])
    return shifted * 0.5 if records.is_floating_point() else shifted


def _after_passes(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Marks:
    seed_torch(0, x.device)
    total = loss(model(x.clone()), y).sum()
    if total.requires_grad:
        torch.autograd.grad(total, [each for each in model.parameters() if each.requires_grad], allow_unused=True)
    with suppress(Exception):  # The evaluation names such a failure.
        model.eval()(x.clone())
    return _marks_of(model)


def _marks_of(model: nn.Module) -> Marks:
    marks: Marks = {}
    seen: dict[int, object] = {}
    waiting: deque[tuple[str, object]] = deque([("", model)])
    while waiting:
        path, value = waiting.popleft()
        if isinstance(value, _NUMBERS):
            marks[path] = False, repr(value)
        elif isinstance(value, Tensor | np.ndarray):
            marks[path] = True, _hash_of(value)
            waiting += ((f"{path}.{name}", each) for name, each in getattr(value, "__dict__", {}).items())
        elif id(value) not in seen and not isinstance(value, _CODE):
            seen[id(value)] = value
            waiting += ((f"{path}.{name}", each) for name, each in _contents(value))
    return {path: mark for path, mark in marks.items() if not path.endswith(".training")}


def _contents(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict):
        for position, (key, item) in enumerate(value.items()):
            yield from [(key, item)] if isinstance(key, str) else [(position, (key, item))]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from enumerate(value)
    yield from getattr(value, "__dict__", {}).items()
    for kind in type(value).__mro__:
        if kind.__module__.partition(".")[0] not in ("builtins", "collections", "torch"):
            for name, held in vars(kind).items():
                if not name.startswith("__"):
                    is_slot = isinstance(held, types.MemberDescriptorType)
                    yield name, getattr(value, name, None) if is_slot else held


def _hash_of(array: Tensor | Array) -> str:
    if isinstance(array, Tensor):
        array = array.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return hashlib.sha256(repr(array.tolist()).encode() if array.dtype == object else array.tobytes()).hexdigest()


def _path_of_buffer(name: str) -> str:
    *modules, buffer = name.split(".")
    return "".join(f"._modules.{module}" for module in modules) + f"._buffers.{buffer}"


def _readable(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in ("", "_modules", "_parameters", "_buffers"))
