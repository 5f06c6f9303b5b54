"""Beside cheats, the built-in invariants judge what honest parties do, and what the protocol still promises."""

from ddpsa_actors.invariants import privacy, progress, sums
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.protocol.readings import Outcome
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario

_TRUST_THE_PARAMETER_SERVER = (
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
    servers, is_led_astray = scenario.cheaters("server"), bool(scenario.cheaters(PARAMETER_SERVER))
    if kind is sums.ExactSum:
        forges = any(
            each.role == "client" and (each.entry.is_arbitrary or "factor" in each.entry.keys)
            for each in scenario.adversaries
        )
        is_checked = scenario.defences.verify_sums and (len(servers) == 1 or not scenario.sharing.threshold)
        return bool(is_checked or not servers) and not forges and not is_led_astray
    return not (is_led_astray and kind in _TRUST_THE_PARAMETER_SERVER)
