"""What a user's classes keep between rounds without listing it in `remembers`, which a resumed run would lose."""

from functools import cache
from inspect import get_annotations
from typing import Any

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.layout import marks_in
from ddpsa_actors.runtime.state import State

_OURS = __name__.partition(".")[0]
Marks = list[str]
"""One for each number, text and array that an attribute leads to."""


class UnlistedState:
    """This compares each of a user's objects with how it began, in the attributes that no built-in class has."""

    def __init__(self) -> None:
        self._watched: list[tuple[Any, dict[str, Marks]]] = []
        self._changed_before: list[str] = []

    def watch(self, instance: Any) -> None:
        """Watches the instance from now on, if a user's class is among its bases."""
        if instance is not None and _custom_bases(instance.__class__):
            self._watched.append((instance, _marks_of(instance)))

    def checkpoint_state(self) -> State:
        return {"changed": self.changed()}

    def restore_state(self, state: State) -> None:
        self._changed_before = state["changed"]

    def require_nothing_lost(self) -> None:
        """Refuses to go on from a checkpoint that lacks something, since the result could silently be another."""
        if self._changed_before:
            raise InputError(
                f"{', '.join(self._changed_before)} changed during the run, and no checkpoint holds that, so the run "
                "cannot be resumed. Nothing was touched. List it in the class's `remembers`, or in a compressor keep "
                "it "
                "in `state`, and start again."
            )

    def changed(self) -> list[str]:
        """Returns each attribute that has changed, as `Class.attribute`."""
        found = {
            f"{_custom_bases(instance.__class__)[0].__name__}.{name}"
            for instance, before in self._watched
            for name, marks in _marks_of(instance).items()
            if marks != before.get(name, [])
        }
        return sorted(found)


def _marks_of(instance: Any) -> dict[str, Marks]:
    kind: type = type(instance)
    of_classes = {name: each for base in reversed(_custom_bases(kind)) for name, each in vars(base).items()}
    of_classes |= {name: each for own in vars(instance).get("_of_classes", {}).values() for name, each in own.items()}
    skipped = _built_in_names(kind).union(getattr(instance, "remembers", ()))
    held = {name: each for name, each in (of_classes | vars(instance)).items() if name not in skipped}
    return {name: marks_in(each) for name, each in held.items() if not name.startswith("__")}


@cache
def _custom_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__[:-1] if base.__module__.partition(".")[0] != _OURS]


@cache
def _built_in_names(kind: type) -> frozenset[str]:
    """Returns the attributes that our own classes declare."""
    ours = (base for base in kind.__mro__ if base not in _custom_bases(kind))
    return frozenset(name for base in ours for name in (*vars(base), *get_annotations(base)))
