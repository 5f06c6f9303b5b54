"""Records of several arrays, held as one structured array so that they are split and dealt like any others."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.source_records import Array


def named_parts(x: Any, records: int | None) -> dict[str, Any] | None:
    """None for a single array. So is a tuple of rows, as `zip` gives, which the number of records tells."""
    if isinstance(x, Mapping):
        return dict(x)
    if not (isinstance(x, tuple) and x and all(getattr(each, "shape", ()) for each in x)):
        return None
    is_rows = len(x) == records and len({tuple(each.shape) for each in x}) == 1
    is_fields = records is None or len({len(each) for each in x}) == 1 or len(x) != records
    return {str(position): each for position, each in enumerate(x)} if is_fields and not is_rows else None


def as_structured(parts: Mapping[str, Array], where: str) -> Array:
    if not parts or not all(isinstance(name, str) and name for name in parts):
        raise InputError(f"{where} must hold one or more tensors, under the names of the model's arguments.")
    if len(counts := {each.shape[:1] for each in parts.values()}) > 1 or () in counts:
        shapes = {name: list(each.shape) for name, each in parts.items()}
        raise InputError(f"{where}: each tensor needs one row for each record, and their shapes are {shapes}.")
    for name, each in parts.items():
        if each.dtype.kind not in "biuf":
            raise InputError(f"{where}[{name!r}] must hold real numbers, not {each.dtype}.")
    form = [(name, each.dtype.newbyteorder("="), each.shape[1:]) for name, each in sorted(parts.items())]
    whole = np.empty(counts.pop(), form)
    for name, each in parts.items():
        whole[name] = each
    return whole


def parts_of(x: Array) -> dict[str, Array]:
    """Empty for plain records."""
    return {name: x[name] for name in x.dtype.names or ()}


def form_of(x: Array) -> dict[str, Any]:
    """Of one record, as data.json holds it."""
    if parts := parts_of(x):
        return {"fields": {name: form_of(each) for name, each in parts.items()}}
    return {"shape": list(x.shape[1:]), "dtype": x.dtype.name}


def shapes_in(form: dict[str, Any]) -> Any:
    return {name: each["shape"] for name, each in form["fields"].items()} if "fields" in form else form["shape"]
