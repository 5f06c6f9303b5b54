"""The scenario, the objects and the metrics that a call from Python asks for."""

from collections.abc import Collection, Mapping
from typing import Any

from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.supplied import Metric, StudyArguments, Supplied
from ddpsa_actors.scenario.ignored_keys import given
from ddpsa_actors.scenario.loading import Source, load_scenario, read_layers
from ddpsa_actors.scenario.modes import BUILT_IN_METRICS, LOWER_IS_BETTER, METRICS_BY_TASK
from ddpsa_actors.scenario.schema import Scenario

_TAKEN = "site", "records", "curves", "own"


def scenario_and_supplied(
    source: Source, arguments: Mapping[str, Any], known: Collection[str] = StudyArguments.__optional_keys__
) -> tuple[Scenario, Supplied]:
    supplied = Supplied.among(arguments, known)
    overrides = overrides_among(arguments)
    changes = {**overrides, **implied_beside(source, overrides, supplied)}
    if supplied.python_data:
        return read_layers(source, changes, supplied.python_data).scenario(), supplied
    return load_scenario(source, changes), supplied


def overrides_among(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    overrides, seed = arguments.get("overrides") or {}, arguments.get("seed")
    if seed is not None and overrides.get("seed", seed) != seed:
        raise InputError(f"seed={seed} and the seed {overrides['seed']} in overrides contradict each other. Keep one.")
    return overrides if seed is None else {**overrides, "seed": seed}


def implied_beside(source: Source, overrides: Mapping[str, Any], supplied: Supplied) -> dict[str, Any]:
    users = read_layers(source, overrides).users if supplied.data is not None else {}
    implied = supplied.implied_keys(given(users, "data.target") is not None and given(users, "data.source") is None)
    if "data.partition" in implied and (partition := overrides.get("data.partition")) in ("iid", "dirichlet"):
        raise InputError(
            f'data.partition = "{partition}" has no effect: data= is a list with an entry for each client.'
        )
    return implied


def custom_metrics(scenario: Scenario, supplied: Supplied) -> Mapping[str, Metric]:
    """Returns the caller's metrics, after checking them and the stopping rule that may name one."""
    metrics = {} if supplied.metrics is None else supplied.metrics
    if not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
        raise InputError('metrics must be a table of functions by name, such as {"recall": recall}.')
    for name in metrics:
        if not isinstance(name, str) or not name or "." in name or name in (*BUILT_IN_METRICS, *_TAKEN):
            raise InputError(f"metrics: {name!r} cannot be a metric's name. It must be new, and hold no full stop.")
    require_metric(scenario.stopping.metric, "stopping.metric", scenario, metrics)
    return metrics


def require_metric(name: str, key: str, scenario: Scenario, metrics: Collection[str]) -> None:
    if name not in (known := [*METRICS_BY_TASK[scenario.data.task], *metrics]):
        hint = did_you_mean(name, known) or f" Choose one of {', '.join(known)}, or pass it in metrics=."
        raise InputError(f"{key}: the run has no metric {name!r}.{hint}")


def is_lower_better(name: str, metrics: Mapping[str, Metric]) -> bool:
    """A user's metric says so as those of torchmetrics do."""
    return name in LOWER_IS_BETTER or getattr(metrics.get(name), "higher_is_better", True) is False


def has_custom_model(scenario: Scenario, supplied: Supplied) -> bool:
    """Says whether any of the user's code computes on training records or on local weights."""
    named = scenario.model.factory, scenario.model.loss, scenario.model.features
    return any(each is not None for each in (*named, supplied.model, supplied.loss, supplied.penalty))
