"""What a user's object holds, in its attributes or in its closures, and the random generators among that."""

import copy
import dis
import logging
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

_VALUES = str, bytes, int, float, complex, np.generic, types.NoneType, types.ModuleType, type, logging.Logger
_LIBRARIES = sys.stdlib_module_names | {"numpy", "pandas", "pyarrow", "torch"}
_CALLED = "__call__", "__getattr__", "__getitem__", "__getitems__", "__iter__", "__next__"

Links = Callable[[Any], Iterator[object]]


def reachable(root: object, *links: Links) -> Iterator[Any]:
    """Yields the object, and once each all that its attributes, its items and any further links lead to."""
    seen: dict[int, object] = {}
    waiting = [root]
    while waiting:
        if isinstance(value := waiting.pop(), _VALUES) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        for follow in links or (items,):
            waiting += follow(value)
        if type(value) not in (dict, list, tuple, set):
            waiting += _attributes(value)


def items(value: object, most: float = float("inf")) -> Iterator[object]:
    """Yields what a container holds, unless that is more than `most` items."""
    if isinstance(value, dict | list | tuple | set | frozenset | deque) and len(value) <= most:
        yield from dict.values(value) if isinstance(value, dict) else value


def _attributes(value: Any) -> Iterator[object]:
    if isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, types.FunctionType):
        yield from (each for each in (vars(value), value.__defaults__, value.__kwdefaults__) if _is_users(value))
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.CellType):
        with suppress(ValueError):  # It is still empty.
            yield value.cell_contents
    elif type(own := getattr(value, "__dict__", None)) is dict:
        yield own
    yield from (getattr(value, name, None) for name in slots_of(value))
    for kind in own_classes(value):
        yield from (each for name, each in vars(kind).items() if name in _CALLED or not name.startswith("__"))


def own_classes(value: object) -> list[type]:
    """Returns the classes of an object that are neither Python's nor those of the numerical libraries."""
    return list(filter(_is_users, type(value).__mro__))


def slots_of(value: Any) -> list[str]:
    """Returns the names of the attributes that lie outside an object's `__dict__`."""
    if type(value).__module__ == "torch.jit._script" and (scripted := vars(value).get("_concrete_type")):
        return list(scripted.get_attributes())
    members = (each for kind in own_classes(value) if "__slots__" in vars(kind) for each in vars(kind).items())
    return [name for name, each in members if isinstance(each, types.MemberDescriptorType)]


def closures(value: object) -> Iterator[object]:
    if isinstance(value, types.FunctionType):
        yield from value.__closure__ or ()


def named_globals(value: object) -> Iterator[object]:
    """Yields the globals that a user's function names, also in the user's other modules."""
    if isinstance(value, types.FunctionType) and _is_users(value):
        for each in map(value.__globals__.get, _global_names(value.__code__)):
            is_own_module = isinstance(each, types.ModuleType) and each.__name__.partition(".")[0] not in _LIBRARIES
            yield from map(vars(each).get, value.__code__.co_names) if is_own_module else [each]


def _is_users(code: type | types.FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
        yield from _global_names(inner)


class _Generator(NamedTuple):
    state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


class Generators:
    """These are the global generators of Python, NumPy and torch, and any others among some objects."""

    def __init__(self, held: Iterator[object]) -> None:
        torch = sys.modules.get("torch")
        self._shared = [_Generator(random.getstate, random.setstate, random.seed), _of_random_state(np.random)]
        self._own = [each for each in map(_as_generator, held) if each]
        self._torch = [_of_torch(torch.default_generator)] if torch else []

    @property
    def has_own(self) -> bool:
        return bool(self._own)

    def without_torch(self) -> "Generators":
        """Returns all of these but torch's global generator."""
        fewer = copy.copy(self)
        fewer._torch = []
        return fewer

    def seed(self, seed: int) -> None:
        for generator in self._shared + self._torch:
            generator.seed(seed)
        for number, generator in enumerate(self._own, 1):
            generator.seed(int(np.random.SeedSequence([seed, number]).generate_state(1, np.uint64)[0]))

    def mark(self) -> bytes:
        """Returns a value that changes when any of them draws."""
        return pickle.dumps([state.numpy() if hasattr(state, "numpy") else state for _, state in self._states()])

    def _states(self) -> list[tuple[_Generator, Any]]:
        return [(each, each.state()) for each in self._own + self._shared + self._torch]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards each generator is where it was before."""
        before = self._states()
        try:
            yield
        finally:
            for generator, state in before:
                generator.set_state(state)


def _as_generator(value: Any) -> _Generator | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _Generator(value.getstate, value.setstate, value.seed)
    if isinstance(value, np.random.RandomState):
        return _of_random_state(value)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        put = partial(setattr, bits, "state")
        return _Generator(lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))
    torch = sys.modules.get("torch")
    return _of_torch(value) if torch and type(value) is torch.Generator else None


def _of_random_state(source: Any) -> _Generator:
    return _Generator(source.get_state, source.set_state, lambda seed: source.seed(seed % 2**32))


def _of_torch(generator: Any) -> _Generator:
    return _Generator(generator.get_state, generator.set_state, generator.manual_seed)
