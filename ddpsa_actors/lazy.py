"""Imports on first use, so that no command waits for a library or a mode that it does not need."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pkgutil import resolve_name
from typing import Any


def lazy_names(package: str, names_by_module: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """Returns the package's `__getattr__`. Modules are named from the top of ddpsa_actors."""
    homes = {name: module for module, names in names_by_module.items() for name in names}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{__package__}.{homes[name]}"), name)

    return find


def class_in(package: str, home: str) -> Any:
    return resolve_name(".".join(filter(None, ["ddpsa_actors", package, home])))
