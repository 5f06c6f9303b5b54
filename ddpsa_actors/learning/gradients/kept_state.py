"""Refuses a model or a loss that keeps anything of the records that it has seen, wherever it keeps it."""

import hashlib
import logging
import types
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.errors import InputError, RunError
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.gradients.model_trial import agree
from ddpsa_actors.learning.inputs import Inputs, Like, mapped, with_fractions
from ddpsa_actors.learning.layout import bytes_of, copy_of, is_shared
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.torch_settings import seed_torch

Marks = dict[str, tuple[bool, str]]
"""By the path to each value that a model holds: whether it is an array or a float, and a hash of it."""

_NUMBERS = bool, int, float, complex, str, bytes, np.generic
_CODE = types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type, logging.Logger


class KeptStateError(InputError):
    def __init__(self, habit: str) -> None:
        super().__init__(habit)
        self.habit = habit

    def __str__(self) -> str:
        return _refusal(self.habit)


class StateWatch:
    """A count of calls, or a table that is built on first use, holds no record, and is allowed here."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        self._watched = _Watched(model, loss)
        self._harmless: set[str] = set()
        self._usual: Marks = {}

    def try_on(self, x: Inputs, y: Tensor) -> None:
        """Tries copies of the model, so that what only a first call keeps is seen too."""
        first = self._watched.copy()
        before, after = marks_in(first.roots), _after_passes(first, x, y)
        if after == before:
            return
        for name, _ in first.model.named_buffers():
            if (path := _path_of_buffer(name)) in before and before[path] != after.get(path):
                raise KeptStateError(f"changes its buffer {name!r} as it runs")
        for name, parameter in first.model.named_parameters():
            path = _path_of_buffer(name).replace("._buffers.", "._parameters.")
            if is_shared(parameter) and before.get(path) != after.get(path):
                raise KeptStateError(f"changes its frozen parameter {name!r} as it runs")
        again = _after_passes(self._watched.copy(), x, y)
        others: list[tuple[str, tuple[bool, str]]] = []
        for change in (_halved, _without_whole_numbers, _reordered):
            with suppress(Exception):  # The model may take only real values.
                others += _after_passes(self._watched.copy(), change(x), change(y)).items()
        if y.is_cpu:  # On a GPU, a negative index cannot be recovered from.
            with suppress(Exception):
                others += _after_passes(self._watched.copy(), mapped(lambda each: -each - 1, x), y).items()
        for path, mark in others:
            could_hold_records, _ = mark
            if mark != after.get(path) and (could_hold_records or again.get(path) == after.get(path)):
                raise KeptStateError(f"keeps something of its records in {_readable(path)!r}")
        changed = {path for path, mark in after.items() if mark != before.get(path)}
        # Where an entry was added, others may follow, as in a table for each size of batch.
        self._harmless |= changed | {_holder_of(path) for path in changed if path not in before}

    def settle(self) -> None:
        """From here on, no further number that the model or the loss holds may change."""
        self._usual = self._marks()

    def _marks(self) -> Marks:
        """A weight that is computed in each call is left out, since torch.func leaves it unreadable."""
        return marks_in(self._watched.roots, with_trainable=False, skipped=self._harmless)

    def require_unchanged(self) -> bool:
        """Raises for a changed tensor or float. It returns False if a whole number or a text has changed.

        That may be a mere tally, so the caller must see whether the model's answers have changed with it.
        """
        is_unchanged = True
        for path, mark in self._marks().items():
            is_new_entry = path not in self._usual and _holder_of(path) in self._harmless
            if mark == self._usual.get(path) or path in self._harmless or is_new_entry:
                continue
            if mark[0]:
                raise RunError(_refusal(f"has changed {_readable(path)!r} during the run, so no epsilon holds for it"))
            is_unchanged = False
        return is_unchanged


class BehaviourWatch:
    """Holds a model, its loss and its penalty to the answers that they first gave, wherever they might keep state.

    Local weights, and how often the model is called, follow from a client's records and from secret samples.
    """

    def __init__(self, answers: Callable[[], list[Tensor]]) -> None:
        self._answers, self._first = answers, answers()

    def require_unchanged(self) -> None:
        answers = self._answers()
        if len(answers) != len(self._first) or not all(map(agree, answers, self._first)):
            raise RunError(
                "The model, the loss or the penalty now answers differently for the same weights and records, so it "
                "keeps state, such as a count of calls or a running statistic of the weights. Here that state "
                "can carry private data between clients, so no epsilon holds. Make it stateless."
            )


@dataclass
class _Watched:
    model: nn.Module
    loss: Loss

    @property
    def roots(self) -> dict[str, object]:
        return {"": self.model, ".loss": self.loss}

    def copy(self) -> "_Watched":
        return copy_of(self, self.model)


def _holder_of(path: str) -> str:
    return path.partition("[")[0] if "[" in path else path


def _refusal(habit: str) -> str:
    return (
        f"The model or the loss {habit}. That state would carry records past the noise and between clients; "
        "make the forward pass stateless."
    )


def _reordered(records: Like) -> Like:
    """Returns records that differ in their order and in their sum, and that any model takes."""
    last = len(records) - 1
    return mapped(lambda each: each[[*range(last, 1, -1), 2, min(3, last)]], records)


def _halved(records: Like) -> Like:
    return with_fractions(lambda each: each * 0.5, _reordered(records))


def _without_whole_numbers(records: Like) -> Like:
    return mapped(lambda each: each if each.is_floating_point() else torch.zeros_like(each), records)


def _after_passes(watched: _Watched, x: Inputs, y: Tensor) -> Marks:
    model, loss = watched.model, watched.loss
    seed_torch(0, x.device)
    total = loss(model(x.clone()), y).sum()
    if total.requires_grad:
        torch.autograd.grad(total, [each for each in model.parameters() if each.requires_grad], allow_unused=True)
    with suppress(Exception):  # The evaluation names such a failure.
        model.eval()(x.clone())
    return marks_in(watched.roots)


def marks_in(roots: dict[str, object], with_trainable: bool = True, skipped: Container[str] = ()) -> Marks:
    """Returns a mark for every number and array that can be reached from these objects."""
    marks: Marks = {}
    seen: dict[int, object] = {}
    waiting = deque(roots.items())
    while waiting:
        path, value = waiting.popleft()
        if isinstance(value, _NUMBERS):
            marks[path] = isinstance(value, float | np.floating), repr(value)
        elif isinstance(value, Tensor | np.ndarray):
            if path not in skipped and (
                with_trainable or not (isinstance(value, nn.Parameter) and value.requires_grad)
            ):
                marks[path] = True, _hash_of(value)
            waiting += ((f"{path}.{name}", each) for name, each in getattr(value, "__dict__", {}).items())
        elif id(value) not in seen and not isinstance(value, _CODE):
            seen[id(value)] = value
            is_module_table = path.endswith(("._modules", "._parameters", "._buffers"))
            waiting += (
                (f"{path}.{name}" if is_module_table else f"{path}[{name}]", each) for name, each in _entries(value)
            )
            waiting += ((f"{path}.{name}", each) for name, each in _attributes(value))
    return {path: mark for path, mark in marks.items() if not path.endswith(".training")}


def _entries(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict):
        for position, (key, item) in enumerate(value.items()):
            yield from [(key, item)] if isinstance(key, str) else [(position, (key, item))]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from enumerate(value)


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.MethodType):
        yield "self", value.__self__
    if isinstance(value, torch.jit.ScriptModule):  # Its tables are no dicts.
        yield from ((f"_buffers.{name}", each) for name, each in value.named_buffers(recurse=False))
        yield from ((f"_parameters.{name}", each) for name, each in value.named_parameters(recurse=False))
        yield from ((f"_modules.{name}", each) for name, each in value.named_children())
        held = {*value.state_dict(), *dict(value.named_children()), *dict(value.named_buffers())}
        yield from ((name, getattr(value, name)) for name in value._concrete_type.get_attributes() if name not in held)
        return
    own = getattr(value, "__dict__", {})
    # A recurrent layer lists its own parameters there again, and torch.func leaves its stand-ins in that list.
    yield from ((name, each) for name, each in own.items() if not name.startswith("_flat_weight"))
    for kind in type(value).__mro__:
        if kind.__module__.partition(".")[0] not in ("builtins", "collections", "torch"):
            for name, held in vars(kind).items():
                if not name.startswith("__") and name not in own:
                    is_slot = isinstance(held, types.MemberDescriptorType)
                    yield name, getattr(value, name, None) if is_slot else held


def _hash_of(array: Tensor | Array) -> str:
    if isinstance(array, np.ndarray):
        return hashlib.sha256(repr(array.tolist()).encode() if array.dtype == object else array.tobytes()).hexdigest()
    try:
        content = bytes_of(array)
    except RuntimeError:  # It was kept from inside `vmap`, where the loss is called on each record.
        raise KeptStateError("keeps something of its records in a tensor") from None
    if is_shared(array) and not len(content) % 8:  # A pretrained model is read many times, and a sum is far faster.
        return str(content.view(np.uint64).sum())
    return hashlib.sha256(content.data).hexdigest()


def _path_of_buffer(name: str) -> str:
    *modules, buffer = name.split(".")
    return "".join(f"._modules.{module}" for module in modules) + f"._buffers.{buffer}"


def _readable(path: str) -> str:
    parts = path.replace("._loss.function", "").split(".")
    return ".".join(part for part in parts if part not in ("", "_modules", "_parameters", "_buffers"))
