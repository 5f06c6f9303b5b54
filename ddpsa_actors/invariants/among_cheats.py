"""Beside cheats, the built-in invariants judge what honest parties do, and what the protocol still promises."""

from ddpsa_actors.invariants import privacy, progress, sums
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.privacy.cheating import can_push_sums
from ddpsa_actors.protocol.readings import Outcome
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario

_TRUST_THE_PARAMETER_SERVER = (
    sums.ExactSum,
    sums.OneSet,
    sums.MinimumRespected,
    sums.CountedOnce,
    privacy.BoundedNorms,
    progress.AbortChangesNothing,
)


def among_cheats(kind: type[Invariant], scenario: Scenario) -> type[Invariant] | None:
    """None if it promises nothing beside these."""
    if not (cheaters := scenario.cheaters()):
        return kind
    if not _still_holds(kind, scenario):
        return None

    def sent(self: Invariant, envelope: Envelope) -> None:
        if envelope.sender not in cheaters:
            kind.sent(self, envelope)

    def measured(self: Invariant, actor: str, reading: object) -> None:
        if actor not in cheaters or isinstance(reading, Outcome):
            kind.measured(self, actor, reading)

    return (
        kind
        if kind in (sums.ExactSum, progress.Recovers)
        else type(kind.__name__, (kind,), {"sent": sent, "measured": measured})
    )


def _still_holds(kind: type[Invariant], scenario: Scenario) -> bool:
    if scenario.cheaters(PARAMETER_SERVER) and kind in _TRUST_THE_PARAMETER_SERVER:
        return False
    return not (kind is sums.ExactSum and can_push_sums(scenario))
