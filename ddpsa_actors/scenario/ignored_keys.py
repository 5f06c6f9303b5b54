"""Which keys a mode ignores. Works on raw settings, so it can run before they are validated."""

from collections.abc import Mapping
from typing import Any

from ddpsa_actors.scenario import tables

_CSV = {"data.source": {"csv"}}
_NOISED = {"privacy.mechanism": {"laplace", "gaussian"}}
_SHARED = {"sharing.scheme": {"additive", "seeded", "shamir"}}
_CLIPPED = {"clipping.method": {"median", "static", "private-quantile"}}
_PRIVATE_QUANTILE = {"clipping.method": {"private-quantile"}}
_CLIENT_LEVEL = {"privacy.unit": {"client"}}
_TROUBLES = ("network.jitter_ms", "network.loss", "network.duplicate", "network.client_dropout")

# A key takes effect only while each of the keys beside it has one of the listed values.
APPLIES_WHEN: dict[str, dict[str, set[str]]] = {
    "data.samples": {"data.source": {"synthetic"}},
    "data.path": {"data.source": {"csv", "npz", "idx"}},
    "data.target": _CSV,
    "data.categories": _CSV,
    "data.ignore": _CSV,
    "data.separator": _CSV,
    "data.decimal": _CSV,
    "data.encoding": _CSV,
    "data.header_row": _CSV,
    "data.client_column": _CSV | {"data.partition": {"column"}},
    "data.alpha": {"data.partition": {"dirichlet"}},
    "data.bounds": {"data.scale": {"bounds"}},
    "model.hidden": {"model.kind": {"mlp"}},
    "model.factory": {"model.kind": {"custom"}},
    "federation.clients": {"data.partition": {"iid", "dirichlet"}},
    "federation.servers": _SHARED,
    "training.momentum": {"training.optimizer": {"sgd"}},
    "training.local_steps": _CLIENT_LEVEL,
    "training.local_learning_rate": _CLIENT_LEVEL,
    "clipping.bound": {"clipping.method": {"static", "private-quantile"}},
    "clipping.quantile": {"clipping.method": {"median", "private-quantile"}},
    "clipping.rate": _PRIVATE_QUANTILE,
    "clipping.budget_share": _PRIVATE_QUANTILE | _NOISED,
    "clipping.per": _CLIPPED,
    "clipping.norm": _CLIPPED,
    "privacy.epsilon_per_round": {"privacy.mechanism": {"laplace"}},
    "privacy.noise_multiplier": {"privacy.mechanism": {"gaussian"}},
    "privacy.epsilon_total": _NOISED,
    "privacy.nominal": _NOISED | {"clipping.method": {"median"}},
    "privacy.delta": _NOISED,
    "privacy.noise": _NOISED,
    "privacy.colluding_clients": _NOISED | {"privacy.noise": {"distributed"}},
    "sharing.threshold": {"sharing.scheme": {"shamir"}},
    "sharing.digits": _SHARED,
    "actors.server": _SHARED,
}


def ignored_keys(settings: Mapping[str, Any]) -> dict[str, str]:
    """Maps each key that is set but has no effect to the reason."""
    ignored = {}
    for key, conditions in APPLIES_WHEN.items():
        if given(settings, key) is None:
            continue
        for switch, values in conditions.items():
            mode = given(settings, switch) or _default(switch)
            if isinstance(mode, str) and mode not in values:
                ignored[key] = f'{key} has no effect when {switch} is "{mode}". Remove it, or change {switch}.'
                break
    if given(settings, "network.calm_from_round") is not None and not any(given(settings, key) for key in _TROUBLES):
        ignored["network.calm_from_round"] = (
            f"network.calm_from_round has no effect without one of {', '.join(_TROUBLES)}."
        )
    return ignored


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
