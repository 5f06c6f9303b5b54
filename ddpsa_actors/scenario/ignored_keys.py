"""Which keys a mode ignores. Works on raw settings, so it can run before they are validated."""

from collections.abc import Iterator, Mapping
from typing import Any

from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.modes import CLIPPING_RULES, CUSTOM, FILES, MECHANISMS, NONE, SCHEMES, TABLES, names_a_class

_CSV = {"data.source": {"csv"}}
_TABLE = {"data.source": TABLES}
_GRID = {"data.source": {"csv", "excel"}}
_READ = {"data.source": FILES | TABLES}
_CLASSES = {"data.task": {"classification"}}
_NOISED = {"privacy.mechanism": {*MECHANISMS, CUSTOM}}
_SHARED = {"sharing.scheme": set(SCHEMES)}
_CLIPPED = {"clipping.method": {*CLIPPING_RULES, CUSTOM}}
LOCAL_KEYS = "training.local_steps", "training.local_learning_rate", "training.proximal"
_TROUBLES = ("network.jitter_ms", "network.loss", "network.duplicate", "network.client_dropout")


def _rules_that_read(key: str) -> dict[str, set[str]]:
    return {"clipping.method": {name for name, entry in CLIPPING_RULES.items() if key in entry.keys} | {CUSTOM}}


def _mechanisms_set_by(key: str) -> dict[str, set[str]]:
    return {"privacy.mechanism": {name for name, entry in MECHANISMS.items() if entry.level_key == key} | {CUSTOM}}


# A key takes effect only while each of the keys beside it has one of the listed values.
APPLIES_WHEN: dict[str, dict[str, set[str]]] = {
    "data.samples": {"data.source": {"synthetic"}},
    "data.path": {"data.source": FILES},
    "data.test_path": _READ,
    "data.validation_path": _READ,
    "data.positive": _CLASSES,
    "data.class_weights": _CLASSES,
    "data.columns": _GRID,
    "data.sheet": {"data.source": {"excel"}},
    "data.target": _TABLE,
    "data.categories": _TABLE,
    "data.ignore": _TABLE,
    "data.separator": _CSV,
    "data.decimal": _GRID,
    "data.encoding": _CSV,
    "data.header_row": _GRID,
    "data.client_column": _TABLE | {"data.partition": {"column"}},
    "data.alpha": {"data.partition": {"dirichlet"}},
    "data.bounds": {"data.scale": {"bounds"}},
    "model.hidden": {"model.kind": {"mlp"}},
    "model.factory": {"model.kind": {"custom"}},
    "federation.clients": {"data.partition": {"iid", "dirichlet"}},
    "federation.servers": _SHARED,
    "training.momentum": {"training.optimizer": {"sgd"}},
    "clipping.bound": _rules_that_read("bound"),
    "clipping.decay": _rules_that_read("decay"),
    "clipping.quantile": _rules_that_read("quantile"),
    "clipping.rate": _rules_that_read("rate"),
    "clipping.budget_share": _rules_that_read("budget_share") | _NOISED,
    "clipping.per": _CLIPPED,
    "clipping.norm": _CLIPPED,
    "privacy.epsilon_per_round": _mechanisms_set_by("epsilon_per_round"),
    "privacy.noise_multiplier": _mechanisms_set_by("noise_multiplier"),
    "privacy.epsilon_total": _NOISED,
    "privacy.nominal": _NOISED
    | {"clipping.method": {name for name, entry in CLIPPING_RULES.items() if entry.reads_records} | {CUSTOM}},
    "privacy.delta": _NOISED,
    "privacy.noise": _NOISED,
    "privacy.colluding_clients": _NOISED | {"privacy.noise": {"distributed"}},
    "privacy.colluding_servers": _NOISED | {"privacy.noise": {"servers"}},
    "privacy.bands": _NOISED,
    "sharing.threshold": {"sharing.scheme": {name for name, entry in SCHEMES.items() if entry.takes_threshold}},
    "sharing.digits": _SHARED
    | {"privacy.mechanism": {name for name, entry in MECHANISMS.items() if not entry.is_integer} | {NONE, CUSTOM}},
    "sharing.bits": _SHARED,
    "actors.server": _SHARED,
}


def ignored_keys(settings: Mapping[str, Any]) -> dict[str, str]:
    """Maps each key that is set but has no effect to the reason."""
    reasons = {key: _why_ignored(key, settings) for key in APPLIES_WHEN if given(settings, key) is not None}
    if given(settings, "network.calm_from_round") is not None and not any(given(settings, key) for key in _TROUBLES):
        reasons["network.calm_from_round"] = (
            f"network.calm_from_round has no effect without one of {', '.join(_TROUBLES)}."
        )
    if given(settings, "network.retry_ms") is not None and not given(settings, "network.retries"):
        reasons["network.retry_ms"] = "network.retry_ms has no effect without network.retries."
    if given(settings, "federation.cohorts") == "cyclic" and given(settings, "federation.clients_per_round") is None:
        reasons["federation.cohorts"] = (
            'federation.cohorts = "cyclic" has no effect without federation.clients_per_round.'
        )
    reasons |= {key: reason for key, reason in _idle_local_keys(settings) if given(settings, key) is not None}
    return {key: reason for key, reason in reasons.items() if reason}


class ClientLevelSteps(int):
    """`local_steps` as inherited from a client-level scenario. With records as the unit, they would cost privacy."""


def with_steps_marked(settings: dict[str, Any]) -> dict[str, Any]:
    if type(steps := given(settings, "training.local_steps")) is not int:
        return settings
    return settings | {"training": settings["training"] | {"local_steps": ClientLevelSteps(steps)}}


def is_client_level(settings: Mapping[str, Any]) -> bool:
    return given(settings, "privacy.unit") == "client"


def _idle_local_keys(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    steps, rate, proximal = LOCAL_KEYS
    count = given(settings, steps)
    is_dropped = isinstance(count, ClientLevelSteps) and not is_client_level(settings)
    if is_dropped:
        yield steps, f'{steps} has no effect when privacy.unit is "record" and it was set for client-level privacy.'
    if is_dropped or count in (None, 1):
        yield proximal, f"{proximal} has no effect unless {steps} is above 1."
        if not is_client_level(settings):
            yield rate, f'{rate} has no effect when privacy.unit is "record", unless {steps} is above 1.'


def takes_effect(key: str, settings: Mapping[str, Any]) -> bool:
    """Whether the modes in `settings` would read the key."""
    return _why_ignored(key, settings) is None


def _why_ignored(key: str, settings: Mapping[str, Any]) -> str | None:
    for switch, values in APPLIES_WHEN[key].items():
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


def given(settings: Mapping[str, Any], dotted: str) -> Any:
    table, key = dotted.split(".")
    content = settings.get(table)
    return content.get(key) if isinstance(content, Mapping) else None


def _default(dotted: str) -> Any:
    table, key = dotted.split(".")
    return getattr(tables, table.capitalize()).model_fields[key].default
