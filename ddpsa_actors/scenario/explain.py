"""Turns pydantic's findings into sentences that name the key."""

from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ddpsa_actors.errors import did_you_mean
from ddpsa_actors.scenario.modes import CHEATS, CLIPPING_RULES, CUSTOM, NONE, OPTION_TABLES, OPTIONS_OF, SWITCHES
from ddpsa_actors.scenario.schema import Scenario

_SHAPES = {
    **{f"data.{key}": "must be a path or a list of paths" for key in ("path", "test_path", "validation_path")},
    "data.positive": "must be a list of one or more labels",
    "data.missing_values": "must be a list of texts or finite numbers",
    "data.bounds": "must be [low, high], or a table of such pairs by column",
    "data.separator": 'must be one character, such as ";" or "\\t"',
}


def explain(error: ValidationError) -> str:
    return "\n".join(dict.fromkeys(_sentence(finding) for finding in error.errors()))


def keys_by_table() -> dict[str, type[BaseModel]]:
    """Returns the class that lists each table's keys."""
    found: dict[str, type[BaseModel]] = {}
    for name, field in Scenario.model_fields.items():
        kinds: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
        for kind in kinds:
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                found[name] = kind
    return found


def _sentence(finding: ErrorDetails) -> str:
    location, kind = finding["loc"], finding["type"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    if kind == "extra_forbidden":
        return f"Unknown key {key}.{_suggestion(location)}"
    if key == "clipping.method" and kind == "missing":
        methods = ", ".join(f'"{name}"' for name in CLIPPING_RULES)
        return f'clipping.method is required: {methods} or "{NONE}".'
    if kind == "missing":
        return f"{key} is required."
    if (switch := ".".join(map(str, location[:2]))) in OPTIONS_OF:
        names = ", ".join(f"'{name}'" for name in SWITCHES[switch] if name != CUSTOM)
        own = "function" if switch == "training.optimizer" else "Class"
        return f"{switch}: must be {names} or 'file.py:{own}' (got {finding['input']!r:.80})."
    if location[0] == "adversaries" and location[2:3] == ("does",):
        names = ", ".join(f"'{name}'" for name in CHEATS)
        return f"adversaries[{location[1]}].does: must be {names} or 'file.py:Class' (got {finding['input']!r:.80})."
    for prefix, shape in _SHAPES.items():
        if key.startswith(prefix):
            return f"{prefix} {shape}."
    if kind == "value_error" and key in OPTION_TABLES:
        return f"{key}: {finding['ctx']['error']} (got {finding['input']!r:.80})."
    if kind == "string_pattern_mismatch":
        return f'{key} must look like "file.py:name", not {finding["input"]!r}.'
    if kind == "model_type":
        example = ", such as { min = 0.9 } or { equals = 3 }" if location[0] == "expect" else ""
        return f"{key} must be a table{example}, not {finding['input']!r}."
    return f"{key}: {finding['msg'].replace('Input should', 'must')} (got {finding['input']!r:.80})."


def _suggestion(location: tuple[int | str, ...]) -> str:
    table, word = str(location[0]), str(location[-1])
    tables = keys_by_table()
    if table == "expect":
        return ' Write a path in quotes, with min, max or equals: "test.r2" = { min = 0.99 }.'
    if homes := [name for name, keys in tables.items() if word in keys.model_fields and name != "expect"]:
        return f" It belongs in [{homes[0]}]."
    if len(location) > 1 and word in ("extends", "seed"):
        return " It belongs at the top of the file, before any table."
    return did_you_mean(word, tables[table].model_fields if len(location) > 1 else [*Scenario.model_fields, "extends"])
