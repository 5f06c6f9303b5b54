"""Puts a model or a loss back as it was given, so that nothing which it keeps of one record meets the next."""

import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._functorch import is_batchedtensor
from torch.overrides import TorchFunctionMode

from ddpsa_actors.learning.layout import is_shared
from ddpsa_actors.learning.reachable import Generators, Links, own_classes, reachable, slots_of

_UNSET = object()
_OPERATORS = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_WRITES = frozenset({"__setitem__", "numpy", "__array__", *(f"__i{each}__" for each in _OPERATORS)})
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Snapshot:
    """A snapshot has all that an object holds in attributes, however deep, and in the attributes of its classes.

    It leaves out the values of the tensors for which `skips` is true.
    """

    def __init__(self, root: object, *links: Links, skips: Callable[[Tensor], bool] = lambda tensor: False) -> None:
        held = list(reachable(root, *links))
        containers = [each for each in held if isinstance(each, dict | list | set | deque | bytearray)]
        self._empty = [each for each in containers if not each]  # Most of a module's containers are.
        self._dicts = [(each, [*each], [*dict.values(each)]) for each in containers if each and isinstance(each, dict)]
        self._sequences = [(each, [*each]) for each in containers if each and not isinstance(each, dict)]
        self._classes = {kind: dict(vars(kind)) for each in held for kind in own_classes(each)}
        self._slots = [(each, name, _read(each, name)) for each in held for name in _slots_and_cells(each)]
        self._arrays = [(each, each.copy()) for each in held if isinstance(each, np.ndarray) and each.flags.writeable]
        self._tables = [(each, each.copy()) for each in held if hasattr(type(each), "_update_inplace")]  # Of pandas.
        tensors = [each for each in held if isinstance(each, Tensor) and _is_plain(each)]
        self._tensors = [(each, each.data, each.data.clone()) for each in tensors if not skips(each)]
        self.skipped = list(filter(skips, tensors))
        self.generators = Generators(iter(held))
        self.rewritten: set[int] = set()
        """The identity of each tensor whose values had to be put back."""

    @property
    def has_tensors(self) -> bool:
        return bool(self._tensors or self._arrays)

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()

    def restore(self) -> None:
        self._restore_containers()
        for kind, attributes in self._classes.items():
            _restore_class(kind, attributes)
        for holder, name, value in self._slots:
            if _read(holder, name) is not value:
                _write(holder, name, value)
        for array, values in self._arrays:
            if not np.array_equal(array, values):
                np.copyto(array, values)
        for table, cells in self._tables:
            table._update_inplace(cells.copy())
        for tensor, memory, content in self._tensors:
            tensor.data = memory
            if not torch.equal(memory, content):
                memory.copy_(content)
                self.rewritten.add(id(tensor))

    def _restore_containers(self) -> None:
        for container in filter(None, self._empty):  # These have been filled since.
            container.clear()
        for mapping, keys, values in self._dicts:
            if len(mapping) != len(keys) or not all(map(is_, dict.values(mapping), values)) or [*mapping] != keys:
                before = list(zip(keys, values, strict=True))
                self.rewritten.update(id(value) for key, value in before if mapping.get(key) is not value)
                mapping.clear()
                for key, value in before:
                    mapping[key] = value
        for sequence, members in self._sequences:
            if len(sequence) != len(members) or not all(map(is_, sequence, members)):
                sequence.clear()
                sequence.update(members) if isinstance(sequence, set) else sequence.extend(members)


class WriteGuard(TorchFunctionMode):
    """It stops code from writing into the tensors that a snapshot has left out."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._memories = {each.untyped_storage().data_ptr() for each in tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.require_no_write(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def require_no_write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._memories:
            return
        name, written = getattr(func, "__name__", ""), kwargs.get("out")
        if name in _WRITES or (name.endswith("_") and not name.endswith("__")) or func == _SET_DATA:
            written = args[0] if args else kwargs.get("tensor")
        elif kwargs.get("max_norm") is not None:
            written = args[1]
        is_own_memory = isinstance(written, Tensor) and _is_plain(written) and not is_batchedtensor(written)
        if is_own_memory and written.untyped_storage().data_ptr() in self._memories:  # type: ignore[union-attr]
            raise NotImplementedError("it writes into a parameter")


@contextmanager
def left_as_it_is(model: nn.Module) -> Iterator[None]:
    """Inside it the model may be called on public records, to look at its outputs. Nothing of that remains."""
    snapshot = Snapshot(model, skips=is_shared)
    with snapshot.restored_afterwards(), snapshot.generators.borrowed(), WriteGuard(snapshot.skipped):
        yield


def _restore_class(kind: type, attributes: dict[str, Any]) -> None:
    now = vars(kind)
    if len(now) != len(attributes) or not all(map(is_, now.values(), attributes.values())):
        for name in now.keys() - attributes.keys():
            delattr(kind, name)
        for name, value in attributes.items():
            if now.get(name, _UNSET) is not value:
                setattr(kind, name, value)


def _slots_and_cells(value: object) -> list[str]:
    return ["cell_contents"] if isinstance(value, types.CellType) else slots_of(value)


def _read(holder: object, name: str) -> object:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return _UNSET


def _write(holder: object, name: str, value: object) -> None:
    if value is _UNSET:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_inference())
