"""Prints every exported name, with the arguments, methods and attributes that it has."""

import dataclasses
import importlib
import importlib.util
import inspect
import json

import ddpsa_actors
from ddpsa_actors.testing import messages

HOMES = ["ddpsa_actors", *(f"ddpsa_actors.{each}" for each in ("mechanisms", "testing", "threats", "studies"))]


def arguments_of(function):
    """Those that may go by position, in order, and those that go by keyword alone."""
    parameters = inspect.signature(function).parameters.values()
    by_position = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    return {str(place): name for place, name in enumerate(by_position)} | {
        each.name: "keyword" for each in parameters if each.kind == each.KEYWORD_ONLY
    }


def members_of(kind):
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    found = {name: {} for name in (*dir(kind), *fields, *getattr(kind, "model_fields", ()))}
    found |= {name: arguments_of(each) for name, each in inspect.getmembers_static(kind, inspect.isfunction)}
    return {name: each for name, each in found.items() if not name.startswith("_") and name not in dir(tuple)}


exported = {f"messages.{name}": each for name, each in vars(messages).items() if name[0] != "_"}
exported = {
    name: each for name, each in exported.items() if isinstance(each, type) and issubclass(each, messages.Message)
}
for home in map(importlib.import_module, filter(importlib.util.find_spec, HOMES)):
    exported |= {f"{home.__name__}.{name}": getattr(home, name) for name in home.__all__}

names = {}
for name, each in exported.items():
    names[name] = arguments_of(each) if inspect.isfunction(inspect.unwrap(each)) else {}
    if inspect.isclass(each):
        names |= {f"{name}.{member}": arguments for member, arguments in members_of(each).items()}
print(json.dumps(names | {"package": ddpsa_actors.__file__}))
