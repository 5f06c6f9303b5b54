"""Settings as TOML would hold them, however they were given."""

import tomllib
from collections.abc import Mapping
from typing import Any

from ddpsa_actors.errors import InputError

MAX_DEPTH = 50
_TOO_DEEP = f"its tables or lists are nested too deeply; the limit is {MAX_DEPTH} levels"


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError."""
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def plain(value: Any, depth: int = 0) -> Any:
    """A copy with Python's own numbers, lists and dicts in place of NumPy's, torch's, tuples and ranges."""
    if depth > MAX_DEPTH:
        raise InputError(f"The scenario cannot be read: {_TOO_DEEP}.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, depth + 1) for item in value]
    return value
