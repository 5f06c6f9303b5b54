"""Puts a model or a loss back as it was given, so that nothing which it keeps of one record meets the next."""

import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.learning.reachable import Generators, Links, own_classes, reachable, slots_of

_UNSET = object()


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
        tensors = (each for each in held if isinstance(each, Tensor) and _is_plain(each) and not skips(each))
        self._tensors = [(each, each.data, each.data.clone()) for each in tensors]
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
                delattr(holder, name) if value is _UNSET else setattr(holder, name, value)
        for array, values in self._arrays:
            if not np.array_equal(array, values):
                np.copyto(array, values)
        for tensor, memory, content in self._tensors:
            tensor.data = memory
            if not torch.equal(memory, content):
                memory.copy_(content)
                self.rewritten.add(id(tensor))

    def _restore_containers(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for mapping, keys, values in self._dicts:
            if len(mapping) != len(keys) or not all(map(is_, dict.values(mapping), values)) or [*mapping] != keys:
                self.rewritten.update(
                    id(old) for key, old in zip(keys, values, strict=True) if mapping.get(key) is not old
                )
                mapping.clear()
                for key, value in zip(keys, values, strict=True):
                    mapping[key] = value
        for sequence, members in self._sequences:
            if len(sequence) != len(members) or not all(map(is_, sequence, members)):
                sequence.clear()
                sequence.update(members) if isinstance(sequence, set) else sequence.extend(members)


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


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_inference())
