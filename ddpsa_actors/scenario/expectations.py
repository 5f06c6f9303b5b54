"""Holds a result against the scenario's [expect] table."""

import json
from collections.abc import Mapping
from typing import Any

from ddpsa_actors.errors import did_you_mean
from ddpsa_actors.scenario.tables import Expectation


def unmet(expect: Mapping[str, Expectation], result: Mapping[str, Any]) -> list[str]:
    """Returns one sentence for each expectation that does not hold."""
    values = _by_path(result)
    failures = []
    for path, wanted in expect.items():
        if path not in values:
            failures.append(f"{path} is not in the result.{did_you_mean(path, values)}")
        elif missed := _missed(wanted, values[path]):
            failures.append(f"{path} is {json.dumps(values[path])}, expected {missed}.")
    return failures


def _missed(wanted: Expectation, value: Any) -> str | None:
    is_number = isinstance(value, int | float)
    if wanted.equals is not None and value != wanted.equals:
        return json.dumps(wanted.equals).removesuffix(".0")
    if wanted.min is not None and not (is_number and value >= wanted.min):
        return f"at least {wanted.min:g}"
    if wanted.max is not None and not (is_number and value <= wanted.max):
        return f"at most {wanted.max:g}"
    return None


def _by_path(value: Any, prefix: str = "") -> dict[str, Any]:
    children = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
    paths = {}
    for key, child in children:
        paths[f"{prefix}{key}"] = child
        paths |= _by_path(child, f"{prefix}{key}.")
    return paths
