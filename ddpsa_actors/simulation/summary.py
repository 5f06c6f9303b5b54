"""What a summary says of the trained model: its metrics, what the adversaries did to it, and what went wrong."""

import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import RunError, WorkerError
from ddpsa_actors.federation.buffering import NOBODY_LEFT
from ddpsa_actors.learning.evaluation import Evaluator, Metrics, Weights
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.tasks.classification import CURVES
from ddpsa_actors.privacy.ledger import STATISTICS
from ddpsa_actors.privacy.signal_to_noise import DROWNED
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.choosing import BOUND
from ddpsa_actors.scenario.modes import CLIPPED, DEFENCES
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name, index_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import has_trait
from ddpsa_actors.simulation.assembly.learning import LearningParts
from ddpsa_actors.simulation.simulation import Simulation

MOST_SITES = 1000
Json = dict[str, Any]


@dataclass(frozen=True)
class FinalMetrics:
    validation: Metrics | None
    test: Metrics | None
    by_client: dict[str, dict[str, Any]] | None
    undefined: dict[str, str]
    """Why each metric that is None has no value, by its path in the summary."""
    curves: dict[str, Any] | None


def final_metrics(learning: LearningParts, weights: Weights, has_classes: bool) -> FinalMetrics:
    evaluator, dataset = learning.evaluator, learning.problem.dataset
    validation = evaluator.evaluate(weights, "validation", evaluator.names)
    test = evaluator.evaluate(weights, "test", (*evaluator.names, *[CURVES] * has_classes))
    curves = test.metrics.pop(CURVES, None) if test else None
    found, by_client, undefined = {"validation": validation, "test": test}, None, {}
    sites, owners = dataset.owners, dataset.test_owners
    if dataset.holders:
        sites, owners = sites or list(map(client_name, range(len(dataset.sizes)))), dataset.holders["test"]
    if test and sites:
        if len(sites) > MOST_SITES:
            undefined["by_client"] = f"there are over {MOST_SITES:,} clients"
        elif owners is None or not (owners >= 0).any():
            undefined["by_client"] = "the test set does not say which site each record is from"
        else:
            by_client, of_sites = {}, evaluator.by_site(weights, owners, len(sites))
            for index, (site, evaluation) in enumerate(zip(sites, of_sites, strict=True)):
                records = int((owners == index).sum())
                by_client[client_name(index)] = {"site": site, "records": records, **evaluation.metrics}
                found[f"by_client.{client_name(index)}"] = evaluation
    reasons = {
        f"{path}.{name}": why
        for path, each in found.items()
        if each
        for name, why in each.reasons.items()
        if name != CURVES
    }
    return FinalMetrics(
        validation.metrics if validation else None,
        test.metrics if test else None,
        by_client,
        reasons | undefined,
        curves,
    )


def about_calibration(scenario: Scenario, metrics: FinalMetrics) -> Iterator[str]:
    """Warns if a bound of the user's may be why the risks of the rarer class are too low, beyond chance."""
    ratio, counts = (metrics.test or {}).get("predicted_to_observed"), (metrics.curves or {}).get("confusion")
    is_users = has_trait(scenario, CLIPPED) and BOUND not in scenario.provenance.chosen
    if ratio is None or not counts or not is_users or scenario.data.class_weights:
        return
    if ratio < min(0.9, 1 - 3 / math.sqrt(max(1, min(map(sum, counts))))):
        yield (
            f"The risks are not calibrated: for the rarer class, the model predicts {ratio:.0%} of the cases that the "
            "test set has. Clipping shrinks that class's gradients most. Raise clipping.bound, or on a table leave "
            "[clipping] out."
        )


async def honest_weights(simulation: Simulation, between_rounds: Callable[[], None]) -> Floats | None:
    """Returns the weights of the same run without its adversaries, or None if that cannot finish."""
    twin = Simulation(simulation.scenario.without_adversaries(), simulation.learning, actors=simulation.cast)
    try:
        await twin.run(between_rounds)
    except WorkerError:
        raise
    except RunError as error:
        log(logging.WARNING, "the run without adversaries failed, so there is no damage to report", cause=str(error))
        return None
    return twin.parameter_server.weights


def cheat_report(simulation: Simulation, records: Iterable[Json], honest: Floats | None) -> Json:
    """Returns the summary's keys on adversaries and defences, if there are any."""
    scenario, evaluator = simulation.scenario, simulation.learning.evaluator
    defences: Json = {
        each.name: {"caught_rounds": [], "accused": [], **each.summary} for each in simulation.setup.protocol.defences
    }
    adversaries: list[Json] = [
        {"actors": each.actors, "does": each.name, "rounds": 0, "caught_rounds": []}
        | ({"isolated_rounds": [], "isolated": []} if each.role == PARAMETER_SERVER else {})
        for each in scenario.adversaries
    ]
    sat_out = 0
    for record in records if defences or adversaries else ():
        sat_out += len(record.get("sat_out", ()))
        for name, accused in record["caught"].items():
            _note(defences[name], "caught_rounds", "accused", record["round"], accused)
        for number in record.get("cheated", ()):
            _note_round(adversaries[number], scenario.adversaries[number], record)
    report: Json = {"defences": defences} if defences else {}
    if not adversaries:
        return report
    weights = simulation.parameter_server.weights
    for found, cheat in zip(adversaries, simulation.cheats.all, strict=True):
        if success := cheat.success:
            found["success_rate"] = success(evaluator, weights)
            found["honest_success_rate"] = None if honest is None else success(evaluator, honest)
    return report | {"adversaries": adversaries, "sat_out": sat_out, **_damage(evaluator, weights, honest)}


def _note_round(found: Json, settings: tables.Adversary, record: Json) -> None:
    found["rounds"] += 1
    for defence, accused in record["caught"].items():
        could_be = settings.mode.is_arbitrary or DEFENCES[defence].catches == settings.role
        if could_be and (not accused or not set(accused).isdisjoint(settings.actors)):
            found["caught_rounds"].append(record["round"])
            break
    if record["isolated"] and "isolated" in found:
        _note(found, "isolated_rounds", "isolated", record["round"], record["isolated"])


def _note(found: Json, rounds: str, parties: str, round: int, names: list[str]) -> None:
    found[rounds].append(round)
    found[parties] = sorted({*found[parties], *names}, key=index_of)


def _damage(evaluator: Evaluator, weights: Floats, honest: Floats | None) -> Json:
    """Returns each test metric less the honest run's."""
    if honest is None or (before := evaluator.evaluate(honest, "test", evaluator.names)) is None:
        return {"honest_test": None, "damage": None}
    after = evaluator.evaluate(weights, "test", evaluator.names)
    assert after is not None
    pairs = {name: (after.metrics[name], metric) for name, metric in before.metrics.items()}
    return {
        "honest_test": before.metrics,
        "damage": {name: None if None in pair else pair[0] - pair[1] for name, pair in pairs.items()},
    }


_WORSE, _RUINOUS = 10, 1e4
RUINED = f"The run diverged: its loss grew over {_RUINOUS:,.0f} times"
_NOT_FINITE = "The run diverged: its weights are not finite."
_LOSS_NOT_FINITE = "The run diverged: its loss is not finite."
_NO_GRADIENT = "The gradient is not finite on any training record"
FATAL = RUINED, _NOT_FINITE, _LOSS_NOT_FINITE, _NO_GRADIENT, f"No sum of the {STATISTICS} completed."
"""A warning that begins with one of these is a failure too."""
DROPPED = "Some messages of your classes reached nobody."
_NEGATIVE_R2 = (
    "An R² below 0 is worse than predicting the mean. To rule out the noise, try --set privacy.mechanism=none. Only a "
    "table's target is scaled, so other large targets need a higher training.learning_rate or more rounds."
)


def troubles_of(simulation: Simulation, metrics: FinalMetrics, round_lines: bytes, wraps: int | None) -> Iterator[str]:
    """Yields a warning for each thing that went wrong in training."""
    ends = round_lines.partition(b"\n")[0], round_lines.rstrip().rpartition(b"\n")[2]
    first, last = map(json.loads, ends)
    if last["reason"] == NOBODY_LEFT:
        yield _why_nobody_is_left(list(map(json.loads, round_lines.splitlines())))
    if _has_no_gradient(first) and _has_no_gradient(last):
        yield (
            f"{_NO_GRADIENT}, so nothing trains. Look in the model, the loss and the data for a root or a logarithm of "
            "zero, a division by zero, or an infinite value."
        )
        return
    if diverged := _divergence(simulation, *_first_and_last_loss(simulation, metrics, first, last)):
        yield f"{diverged} {_cause(simulation, wraps)}"
    elif _has_no_gradient(last) and not simulation.scenario.adversaries:
        yield f"{_NO_GRADIENT} in the last round, so training has stopped. {_cause(simulation, wraps)}"
    elif count := simulation.diagnostics.non_finite_records:
        yield f"{count:,} record gradients were not finite and counted as zero."
    elif ((metrics.test or metrics.validation or {}).get("r2") or 0) < 0 and not (
        simulation.warnings or simulation.learning.warnings or not simulation.tally.completed
    ):
        yield _NEGATIVE_R2


def _has_no_gradient(record: Json) -> bool:
    return bool(record["non_finite_records"]) and record["train_loss"] is None


def about_dropped_messages(simulation: Simulation) -> Iterator[str]:
    """Cheats send bad messages on purpose, and a user's classes by mistake."""
    if simulation.screen.first_dropped and simulation.parties.custom_roles and not simulation.scenario.adversaries:
        advice = "A party of a new role, or a new route, needs a Protocol that declares it."
        yield f"{DROPPED} {simulation.screen.first_dropped} {advice}"


def _first_and_last_loss(
    simulation: Simulation, metrics: FinalMetrics, first_round: Json, last_round: Json
) -> Sequence[float | None]:
    """Returns the losses on held-out records, or else those that the clients computed. One not finite is None."""
    if last := metrics.validation or metrics.test:
        split = "validation" if metrics.validation else "test"
        learning = simulation.learning
        first = learning.evaluator.round_metrics(Layout(learning.learner.problem.model).weights(), split)
        return first["loss"] if first else None, last["loss"]
    is_read = last_round["train_loss"] is not None or last_round["non_finite_records"]
    return first_round["train_loss"] if is_read else None, last_round["train_loss"]


def _divergence(simulation: Simulation, first: float | None, last: float | None) -> str | None:
    if not np.isfinite(simulation.parameter_server.weights).all():
        return _NOT_FINITE
    if first is not None and last is None:
        return _LOSS_NOT_FINITE
    if first is None or last is None or last <= first + (_WORSE - 1) * abs(first):
        return None
    # Noise moves even a start that is perfect, and a cheat's damage is what its scenario is there to show.
    if last > first + _RUINOUS * max(abs(first), 1e-3) and not simulation.scenario.adversaries:
        return f"{RUINED}, from {first:.3g} to {last:.3g}."
    return f"The run diverged: its loss went from {first:.3g} to {last:.3g}."


def _cause(simulation: Simulation, wraps: int | None) -> str:
    guarantee = simulation.setup.plan.guarantee
    if simulation.scenario.adversaries:
        return "The adversaries are the likely cause."
    if wraps or simulation.setup.plan.quantisation.warnings:
        return "The narrow ring is the likely cause. Raise sharing.bits."
    if any(each.startswith(DROWNED) for each in simulation.warnings):
        return "The noise is the likely cause. Raise the budget, or take fewer rounds."
    is_local = guarantee.unit.is_whole_client or guarantee.unit.releases_per_round > 1
    rates = "training.learning_rate" + " or training.local_learning_rate" * is_local
    return f"Lower {rates}{', or the noise of each round' * bool(guarantee.mechanism)}."


def _why_nobody_is_left(history: list[Json]) -> str:
    lost = Counter(why for record in history for why in record["left_out"].values())
    ending, remedy = f"The last rounds aborted, because {NOBODY_LEFT}.", "raise federation.max_participations."
    if not lost:
        return f"{ending} The few that remain cannot fill a buffer, so {remedy}"
    why, count = lost.most_common(1)[0]
    return f"{ending} A client was left out {count:,} times because {why}. Mend that, or else {remedy}"
