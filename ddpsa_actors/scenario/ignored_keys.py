"""Which keys a mode ignores. Works on raw settings, so it can run before they are validated."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.modes import (
    CUSTOM,
    SWITCHES,
    is_custom,
    mode_named,
    names_a_class,
)

LOCAL_KEYS = "training.local_steps", "training.local_learning_rate", "training.proximal"
_OF_A_BUFFER = "federation.concurrency", "federation.max_staleness", "federation.max_participations"
_TROUBLES = ("network.jitter_ms", "network.loss", "network.duplicate", "network.client_dropout")


def _readers() -> dict[str, dict[str, set[str]]]:
    found: dict[str, dict[str, set[str]]] = defaultdict(partial(defaultdict, set))
    for switch, modes in SWITCHES.items():
        for name, mode in modes.items():
            for key in (*mode.requires, *mode.reads):
                found[key][switch].add(name)
    return dict(found)


_READERS = _readers()
"""A key takes effect only while each of the switches beside it is set to one of the listed modes."""


def ignored_keys(settings: Mapping[str, Any]) -> dict[str, str]:
    """Maps each key that is set but has no effect to the reason."""
    reasons = {key: _why_ignored(key, settings) for key in _READERS if given(settings, key) is not None}
    if given(settings, "network.calm_from_round") is not None and not any(given(settings, key) for key in _TROUBLES):
        reasons["network.calm_from_round"] = (
            f"network.calm_from_round has no effect without one of {', '.join(_TROUBLES)}."
        )
    if given(settings, "network.retry_ms") is not None and not given(settings, "network.retries"):
        reasons["network.retry_ms"] = "network.retry_ms has no effect without network.retries."
    if given(settings, "defences.byzantine") is not None and not given(settings, "defences.aggregate"):
        reasons["defences.byzantine"] = "defences.byzantine has no effect without defences.aggregate."
    if given(settings, "federation.cohorts") == "cyclic" and given(settings, "federation.clients_per_round") is None:
        reasons["federation.cohorts"] = (
            'federation.cohorts = "cyclic" has no effect without federation.clients_per_round.'
        )
    for key in () if given(settings, "federation.buffer") else _OF_A_BUFFER:
        reasons |= {key: f"{key} has no effect without federation.buffer."} if given(settings, key) is not None else {}
    reasons |= {key: reason for key, reason in _idle_local_keys(settings) if given(settings, key) is not None}
    return {key: reason for key, reason in reasons.items() if reason}


def is_client_level(settings: Mapping[str, Any]) -> bool:
    return given(settings, "privacy.unit") == "client"


def _idle_local_keys(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    steps, rate, proximal = LOCAL_KEYS
    if given(settings, steps) in (None, 1) and not is_custom(given(settings, "training.algorithm")):
        yield proximal, f"{proximal} has no effect unless {steps} is above 1."
        if not is_client_level(settings):
            yield rate, f'{rate} has no effect when privacy.unit is "record", unless {steps} is above 1.'


def takes_effect(key: str, settings: Mapping[str, Any]) -> bool:
    """Says whether the modes in `settings` would read the key."""
    return _why_ignored(key, settings) is None


def _why_ignored(key: str, settings: Mapping[str, Any]) -> str | None:
    scheme = given(settings, "sharing.scheme")
    if isinstance(scheme, str) and (entry := mode_named("sharing.scheme", scheme)) and key in entry.also_reads:
        return None
    for switch, values in _READERS[key].items():
        mode = given(settings, switch) or _default(switch)
        if isinstance(mode, str) and (CUSTOM if names_a_class(mode) else mode) not in values:
            return f'{key} has no effect when {switch} is "{mode}". Remove it, or change {switch}.'
    return None


def without(settings: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {
        table: {key: value for key, value in content.items() if f"{table}.{key}" not in keys}
        if isinstance(content, dict)
        else content
        for table, content in settings.items()
    }


def with_keys(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Sets dotted keys, except in a table that is none, which validation will report."""
    settings = dict(settings)
    for dotted, value in values.items():
        table, key = dotted.split(".")
        if isinstance(content := settings.get(table) or {}, dict):
            settings[table] = content | {key: value}
    return settings


def given(settings: Mapping[str, Any], dotted: str) -> Any:
    """Returns the value of `table.key`, or of one option under that key, or None."""
    found: Any = settings
    for part in dotted.split(".", 2):
        found = found.get(part) if isinstance(found, Mapping) else None
    return found


def _default(dotted: str) -> Any:
    table, key = dotted.split(".")
    return getattr(tables, table.capitalize()).model_fields[key].default
