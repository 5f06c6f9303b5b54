"""The scenario, the objects and the metrics that a call from Python asks for."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.supplied import Metric, StudyArguments, Supplied
from ddpsa_actors.scenario.draft import Caller
from ddpsa_actors.scenario.ignored_keys import given
from ddpsa_actors.scenario.loading import Source, read_layers
from ddpsa_actors.scenario.modes import BUILT_IN_METRICS, LOWER_IS_BETTER, METRICS_BY_TASK, is_custom
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.data import task_in
from ddpsa_actors.simulation.assembly.mechanisms import claims_epsilon

_TAKEN = "site", "records", "curves", "own"
_REPLACEABLE = {"brier", "predicted_to_observed"}


def scenario_and_supplied(
    source: Source, arguments: Mapping[str, Any], known: Collection[str] = StudyArguments.__optional_keys__
) -> tuple[Scenario, Supplied]:
    supplied = Supplied.among(arguments, known)
    overrides = overrides_among(arguments)
    changes = {**overrides, **implied_beside(source, overrides, supplied)}
    caller = caller_with(supplied)
    if isinstance(source, Scenario) and not (
        changes or caller.data or caller.has_model or source.provenance.lacks_task
    ):
        return source, supplied
    return read_layers(source, changes, caller).scenario(), supplied


def caller_with(supplied: Supplied) -> Caller:
    tasks: dict[str, str | None] = {}

    def task_of(scenario: Scenario) -> str | None:
        if (terms := repr((scenario.data, scenario.privacy.unit, claims_epsilon(scenario, supplied)))) not in tasks:
            tasks[terms] = None
            with suppress(InputError):  # Whoever reads the table for a run meets the same error.
                tasks[terms] = task_in(scenario, supplied)
        return tasks[terms]

    return Caller(supplied.python_data, supplied.model is not None or supplied.loss is not None, task_of)


def overrides_among(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    overrides, seed = arguments.get("overrides") or {}, arguments.get("seed")
    if seed is not None and overrides.get("seed", seed) != seed:
        raise InputError(f"seed={seed} and the seed {overrides['seed']} in overrides contradict each other. Keep one.")
    return overrides if seed is None else {**overrides, "seed": seed}


def implied_beside(source: Source, overrides: Mapping[str, Any], supplied: Supplied) -> dict[str, Any]:
    users = read_layers(source, overrides).users if supplied.data is not None else {}
    implied = supplied.implied_keys(given(users, "data.target") is not None and given(users, "data.source") is None)
    if supplied.persons is not None and (supplied.data is None or given(users, "data.person_column")):
        raise InputError("persons= goes with data=, in place of data.person_column.")
    if supplied.persons is not None and (unit := given(users, "privacy.unit")) not in (None, "person"):
        raise InputError(f'persons= makes a person the unit, and privacy.unit is "{unit}". Keep one.')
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
        if not isinstance(name, str) or not name or "." in name or name in (*BUILT_IN_METRICS - _REPLACEABLE, *_TAKEN):
            raise InputError(f"metrics: {name!r} cannot be a metric's name. It must be new, and hold no full stop.")
    require_metric(scenario.stopping.metric, "stopping.metric", scenario, metrics)
    return metrics


def require_metric(name: str, key: str, scenario: Scenario, metrics: Collection[str]) -> None:
    if name == "predicted_to_observed" and name not in metrics:
        raise InputError(f'{key}: {name} is best at 1, and neither higher nor lower is better. Use "brier".')
    if name not in (known := [*METRICS_BY_TASK[scenario.data.task], *metrics]):
        hint = did_you_mean(name, known) or f" Choose one of {', '.join(known)}, or pass it in metrics=."
        raise InputError(f"{key}: the run has no metric {name!r}.{hint}")


def is_lower_better(name: str, metrics: Mapping[str, Metric]) -> bool:
    """A user's metric says so as those of torchmetrics do."""
    return getattr(metrics[name], "higher_is_better", True) is False if name in metrics else name in LOWER_IS_BETTER


def has_custom_model(scenario: Scenario, supplied: Supplied) -> bool:
    """Says whether any of the user's code computes on training records or on local weights."""
    named = scenario.model.factory, scenario.model.loss, scenario.model.features
    given = supplied.model, supplied.loss, supplied.penalty
    return any(each is not None for each in (*named, *given)) or is_custom(scenario.training.algorithm)
