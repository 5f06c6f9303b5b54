"""Which keys a mode ignores. Works on raw settings, so it can run before they are validated."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.modes import CUSTOM, SWITCHES, is_custom, mode_named, names_a_class

STEPS = "training.local_steps"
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
    reasons |= {key: reason for key, reason in _lacking_a_companion(settings) if given(settings, key) is not None}
    return {key: reason for key, reason in reasons.items() if reason}


def _lacking_a_companion(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each key that needs another one which these settings lack, with the reason."""

    def lacks(key: str, companion: str) -> tuple[str, str]:
        return key, f"{key} has no effect without {companion}."

    if not any(given(settings, key) for key in _TROUBLES):
        yield lacks("network.calm_from_round", f"one of {', '.join(_TROUBLES)}")
    if not given(settings, "network.retries"):
        yield lacks("network.retry_ms", "network.retries")
    if not given(settings, "defences.aggregate"):
        yield lacks("defences.byzantine", "defences.aggregate")
    if given(settings, "federation.cohorts") == "cyclic" and given(settings, "federation.clients_per_round") is None:
        yield "federation.cohorts", 'federation.cohorts = "cyclic" has no effect without federation.clients_per_round.'
    if not given(settings, "federation.buffer"):
        yield from (lacks(key, "federation.buffer") for key in _OF_A_BUFFER)
    if given(settings, STEPS) in (None, 1) and not is_custom(given(settings, "training.algorithm")):
        proximal, rate = "training.proximal", "training.local_learning_rate"
        yield proximal, f"{proximal} has no effect unless {STEPS} is above 1."
        if not is_client_level(settings):
            yield rate, f'{rate} has no effect when privacy.unit is "record", unless {STEPS} is above 1.'


def is_client_level(settings: Mapping[str, Any]) -> bool:
    return given(settings, "privacy.unit") == "client"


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
