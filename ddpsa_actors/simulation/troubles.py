"""What went wrong in the training of a finished run, and the likeliest cause."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ddpsa_actors.federation.buffering import NOBODY_LEFT
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.privacy.ledger import STATISTICS
from ddpsa_actors.privacy.signal_to_noise import DROWNED
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.summary import FinalMetrics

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
    """Yields each as a warning."""
    ends = round_lines.partition(b"\n")[0], round_lines.rstrip().rpartition(b"\n")[2]
    first, last = map(json.loads, ends)
    has_none = [bool(each["non_finite_records"]) and each["train_loss"] is None for each in (first, last)]
    if last["reason"] == NOBODY_LEFT:
        yield (
            f"The last rounds aborted, because {NOBODY_LEFT}: too many updates were lost or dropped. Raise "
            "federation.max_participations, or take fewer rounds."
        )
    if all(has_none):
        yield (
            f"{_NO_GRADIENT}, so nothing trains. Look in the model, the loss and the data for a root or a logarithm of "
            "zero, a division by zero, or an infinite value."
        )
        return
    if diverged := _divergence(simulation, *_first_and_last_loss(simulation, metrics, first, last)):
        yield f"{diverged} {_cause(simulation, wraps)}"
    elif has_none[1] and not simulation.scenario.adversaries:
        yield f"{_NO_GRADIENT} in the last round, so training has stopped. {_cause(simulation, wraps)}"
    elif count := simulation.diagnostics.non_finite_records:
        yield f"{count:,} record gradients were not finite and counted as zero."
    elif ((metrics.test or metrics.validation or {}).get("r2") or 0) < 0 and not (
        simulation.warnings or simulation.learning.warnings or not simulation.tally.completed
    ):
        yield _NEGATIVE_R2


def about_dropped_messages(simulation: Simulation) -> Iterator[str]:
    """Cheats send bad messages on purpose, and a user's classes by mistake."""
    if simulation.screen.first_dropped and simulation.parties.custom_roles and not simulation.scenario.adversaries:
        advice = "A party of a new role, or a new route, needs a Protocol that declares it."
        yield f"{DROPPED} {simulation.screen.first_dropped} {advice}"


def _first_and_last_loss(
    simulation: Simulation, metrics: FinalMetrics, first_round: dict[str, Any], last_round: dict[str, Any]
) -> Sequence[float | None]:
    """Returns them on held-out records, or failing those, as the clients computed them. None is not finite."""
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
    is_ruined = last > first + _RUINOUS * max(abs(first), 1e-3) and not simulation.scenario.adversaries
    return f"{f'{RUINED},' if is_ruined else 'The run diverged: its loss went'} from {first:.3g} to {last:.3g}."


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
