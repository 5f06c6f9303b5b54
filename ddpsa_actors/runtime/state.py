"""Each part of a run gives its own state to a checkpoint, and takes it back on a resume."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Protocol

State = dict[str, Any]
"""Its values are plain data, NumPy arrays and messages. Its names are in the files, so a change needs a migration."""


class Stateful(Protocol):
    def checkpoint_state(self) -> State: ...

    def restore_state(self, state: State) -> None: ...


class Remembering:
    """Its state is the attributes that it lists."""

    remembers: ClassVar[tuple[str, ...]] = ()
    """The attributes that a checkpoint keeps, besides those that its base classes list."""

    def __init_subclass__(cls) -> None:
        inherited = (name for base in reversed(cls.__mro__) for name in vars(base).get("remembers", ()))
        cls.remembers = tuple(dict.fromkeys(inherited))

    def checkpoint_state(self) -> State:
        # An attribute may be set only in a later round.
        return {name: getattr(self, name) for name in self.remembers if hasattr(self, name)}

    def restore_state(self, state: State) -> None:
        for name in filter(state.__contains__, self.remembers):
            setattr(self, name, _of_the_same_kind(state[name], getattr(self, name, None)))


def _of_the_same_kind(stored: Any, fresh: Any) -> Any:
    """A checkpoint holds a plain dict, so a `defaultdict` or a `Counter` gets its kind back from the fresh one."""
    if type(stored) is not dict or type(fresh) is dict or not isinstance(fresh, dict):
        return stored
    value = copy.copy(fresh)
    value.clear()
    value.update(stored)
    return value


def merged_state(parts: Iterable[Stateful]) -> State:
    """Returns the state of one party from those of its parts."""
    return {name: value for part in parts for name, value in part.checkpoint_state().items()}


def joint_state(parts: Mapping[str, Stateful]) -> State:
    """Returns the parts' states by attribute and then by part, so that a great many clients make a few flat tables."""
    return transposed({name: part.checkpoint_state() for name, part in parts.items()})


def transposed(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, State]:
    found: dict[str, State] = defaultdict(dict)
    for outer, table in tables.items():
        for inner, value in table.items():
            found[inner][outer] = value
    return dict(found)
