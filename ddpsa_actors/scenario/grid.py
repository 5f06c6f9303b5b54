"""Expands [sweep] into one checked scenario per run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from pydantic import Field, ValidationError

from ddpsa_actors.errors import InputError
from ddpsa_actors.scenario.draft import NO_CALLER, Caller, SetBy, Settings, merged
from ddpsa_actors.scenario.ignored_keys import given
from ddpsa_actors.scenario.loading import Layers, Source, explain, nested, read_layers, validated
from ddpsa_actors.scenario.modes import BUILT_IN_METRICS, METRICS_BY_TASK, OPTION_TABLES
from ddpsa_actors.scenario.refusals import RIVAL_KEYS
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Data, Positive, Round, Table

MAX_RUNS = 10_000
_KEYS_IN_WORDS = {
    "privacy.epsilon_total": "total epsilon",
    "data.path": "data",
    "model.factory": "model",
    "federation.deadline_ms": "deadline in ms",
    "network.latency_ms": "latency in ms",
    "network.jitter_ms": "jitter in ms",
    "network.bandwidth_mbps": "bandwidth in Mbit/s",
    "model.hidden": "hidden layers",
}


class Analysis(Table):
    """These are the keys of [sweep] that say what to make of the runs."""

    choose: list[str] = Field(default_factory=list)
    choose_by: str = "loss"
    converged_loss: Positive | None = None
    target: float | None = None
    target_metric: str = "loss"
    loss_at: list[Round] = Field(default_factory=list)


class _Variant(NamedTuple):
    name: str | None
    fixed: Settings
    axes: Settings
    """The values to try, by dotted key."""


@dataclass(frozen=True)
class Cell:
    variant: str | None
    values: dict[str, Any]
    """The swept keys that take effect in this run."""
    scenario: Scenario


@dataclass(frozen=True)
class Grid:
    cells: list[Cell]
    """By variant, then by the keys as written, the last changing fastest."""
    analysis: Analysis


def load_grid(source: Source, overrides: Mapping[str, Any] | None = None, caller: Caller = NO_CALLER) -> Grid:
    layers = read_layers(source, overrides, caller)
    if not (table := _sweep_table(layers)):
        raise InputError("The scenario has no [sweep] table. Add one, or use `ddpsa run`.")
    analysis, variants = _analysis_in(table), _variants_in(table)
    if (count := sum(math.prod(map(len, each.axes.values())) for each in variants)) > MAX_RUNS:
        raise InputError(f"The sweep has {count:,} runs; the limit is {MAX_RUNS:,}.")

    cells, ignored, compares_units = [], dict[str, str](), _has_both_units(layers, variants)
    for name, fixed, axes in variants:
        for values in product(*axes.values()):
            cell, idle = _cell(layers, name, fixed, dict(zip(axes, values, strict=True)), compares_units)
            cells.append(cell)
            ignored |= idle
    _refuse_idle_keys(variants, cells, ignored)
    _refuse_idle_analysis(cells, analysis)
    return Grid(cells, analysis)


def swept_keys(source: Source, overrides: Mapping[str, Any] | None) -> set[str]:
    """Returns the keys that the grid or a variant sets."""
    variants = _variants_in(_sweep_table(read_layers(source, overrides)))
    return {key for each in variants for key in (*each.fixed, *each.axes)}


def _sweep_table(layers: Layers) -> Settings:
    table = merged(layers.written.settings, layers.changes).get("sweep")
    return table if isinstance(table, dict) else {}


def _refuse_idle_keys(variants: list[_Variant], cells: list[Cell], ignored: dict[str, str]) -> None:
    for key, reason in ignored.items():
        if all(given(cell.scenario.settings(), key) is None for cell in cells):
            raise InputError(f"In every run of the sweep, {reason}")
    for key in dict.fromkeys(key for each in variants for key in each.axes):
        if all(_is_fixed(key, each.fixed) for each in variants if key in each.axes):
            raise InputError(f"sweep: {key} has no effect, because every variant that sweeps it also fixes it.")


def _is_fixed(key: str, fixed: Settings) -> bool:
    """Says whether a variant fixes the key, or a rival that replaces it."""
    return key in fixed or any(key in rivals and not fixed.keys().isdisjoint(rivals) for rivals in RIVAL_KEYS)


def _refuse_idle_analysis(cells: list[Cell], analysis: Analysis) -> None:
    for key in analysis.choose:
        if key == "seed" or not any(key in cell.values for cell in cells):
            raise InputError(f"sweep.choose: {key!r} is not a swept key other than the seed.")
    if "choose_by" in analysis.model_fields_set and not analysis.choose:
        raise InputError("sweep.choose_by has no effect without sweep.choose.")
    if "target_metric" in analysis.model_fields_set and analysis.target is None:
        raise InputError("sweep.target_metric has no effect without sweep.target.")
    for scenario in (cell.scenario for cell in cells):
        each_round = *METRICS_BY_TASK[scenario.data.task][:2], scenario.stopping.metric
        if analysis.target_metric in BUILT_IN_METRICS and analysis.target_metric not in each_round:
            raise InputError(
                f'sweep.target_metric: "{analysis.target_metric}" is not read in every round. Make it the '
                "stopping.metric, with a stopping.target."
            )
    if analysis.model_fields_set and not all(cell.scenario.data.has_validation for cell in cells):
        raise InputError(f"sweep.{min(analysis.model_fields_set)} reads the validation split, and data.split has none.")


def _has_both_units(layers: Layers, variants: list[_Variant]) -> bool:
    usual, key = given(layers.written.settings, "privacy.unit") or "record", "privacy.unit"
    units = [unit for _, fixed, axes in variants for unit in ([fixed[key]] if key in fixed else axes.get(key, [usual]))]
    return "client" in units and "record" in units


def _cell(
    layers: Layers, variant: str | None, fixed: Settings, point: Settings, compares_units: bool
) -> tuple[Cell, dict[str, str]]:
    """Returns the run, and the keys that were set on purpose but have no effect in it. --set has the last word."""
    draft = layers.written.changed(nested(point))
    if compares_units:  # Steps that all runs share are then those of the client-level ones.
        draft = draft.with_steps_for_clients()
    draft = draft.changed(nested(fixed)).changed(layers.changes, SetBy.CHOICE)
    split = given(draft.with_defaults, "data.split") or Data().split  # Its default follows from [sweep].
    draft = draft.changed({"data": {"split": split}})
    draft.settings.pop("sweep")
    idle, swept = draft.idle_keys(), {".".join(key.split(".")[:2]) for key in (*point, *fixed)}
    on_purpose = {key: reason for key, reason in idle.items() if key in swept or draft.set_by.get(key) is SetBy.CHOICE}
    draft = draft.without(set(idle))
    try:
        scenario = validated(draft, has_seed=_has_users_seed(layers.users, variant))
    except InputError as error:
        raise InputError(f"In the run with {label(variant, point)}: {error}") from None
    values = {key: given(draft.settings, key) for key in point}
    return Cell(variant, {key: value for key, value in values.items() if value is not None}, scenario), on_purpose


def _has_users_seed(users: Settings, variant: str | None) -> bool:
    """The seeds of a bundled sweep still repeat its runs, but nobody chose them for the user's own data."""
    table = users.get("sweep", {})
    own = (table.get("variants") or {}).get(variant, {})
    return any("seed" in each for each in (users, table, own, own.get("grid", {})))


def label(variant: str | None, values: Mapping[str, Any]) -> str:
    parts = [f"{_in_words(key)} {_written(value)}" for key, value in values.items()]
    return ", ".join([variant, *parts] if variant else parts) or "all runs"


def _in_words(key: str) -> str:
    """A key such as `method` says nothing without its table."""
    *tables, name = key.split(".")
    return _KEYS_IN_WORDS.get(key) or (tables[-1] if tables and name in ("method", "kind") else name).replace("_", " ")


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{_in_words(key)} {_written(each)}" for key, each in value.items()) + ")"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_written, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _analysis_in(table: Settings) -> Analysis:
    try:
        return Analysis.model_validate({key: table[key] for key in Analysis.model_fields if key in table})
    except ValidationError as error:
        raise InputError(f"sweep.{explain(error)}") from None


def _variants_in(table: Settings) -> list[_Variant]:
    common = _axes({key: value for key, value in table.items() if key not in ("variants", *Analysis.model_fields)})
    if (tables := table.get("variants")) is None:
        return [_Variant(None, {}, common)]
    if not (tables and isinstance(tables, dict) and all(isinstance(each, dict) for each in tables.values())):
        raise InputError("sweep.variants must hold one table per variant, such as [sweep.variants.adaptive].")
    variants = []
    for name, keys in tables.items():
        fixed, own = _dotted({key: value for key, value in keys.items() if key != "grid"}), _axes(keys.get("grid", {}))
        variants.append(_Variant(name, fixed, own | {key: each for key, each in common.items() if key not in own}))
    return variants


def _axes(table: Any) -> Settings:
    axes = _dotted(table) if isinstance(table, dict) else {"grid": None}
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise InputError(f'sweep: "{key}" must be a list of the values to try, not {values!r}.')
    return axes


def _dotted(table: Settings) -> Settings:
    """TOML nests a dotted key that is not in quotes; both spellings mean the same here."""
    flat: Settings = {}
    for key, value in table.items():
        is_nested = isinstance(value, dict) and "." not in key and value
        flat |= {f"{key}.{inner}": item for inner, item in value.items()} if is_nested else {key: value}
    for key in OPTION_TABLES:
        if isinstance(flat.get(key), dict) and flat[key]:
            flat |= {f"{key}.{option}": item for option, item in flat.pop(key).items()}
    return flat
