"""Runs one scenario under the invariants."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Unpack

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.errors import InputError, InvariantViolation, StalledError, did_you_mean
from ddpsa_actors.federation.events import Outcome
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.invariants.privacy import BoundedNorms, Charged, EnoughNoise, FreshRandomness
from ddpsa_actors.invariants.sums import (
    AbortChangesNothing,
    CountedOnce,
    EveryRoundEnds,
    ExactSum,
    MinimumRespected,
    Recovers,
    WithinMaxNorm,
)
from ddpsa_actors.learning.supplied import StudyArguments, Supplied
from ddpsa_actors.privacy.cheating import can_push_sums
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.scenario.loading import Source, load_scenario, with_seeded_default
from ddpsa_actors.scenario.modes import OWN_PROTOCOL
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario, unchecked_copy
from ddpsa_actors.scenario.tables import Actors, has_trait
from ddpsa_actors.scenario.user_code import load_subclass
from ddpsa_actors.simulation.assembly.arguments import scenario_and_supplied
from ddpsa_actors.simulation.assembly.learning import LearningParts
from ddpsa_actors.simulation.assembly.protocols import protocol_class
from ddpsa_actors.simulation.collectors.traffic import FailingRound
from ddpsa_actors.simulation.exposure import KeepsTrust
from ddpsa_actors.simulation.preparation import Preparation
from ddpsa_actors.simulation.simulation import Simulation

_GENERAL: tuple[type[Invariant], ...] = (
    ExactSum,
    MinimumRespected,
    CountedOnce,
    FreshRandomness,
    BoundedNorms,
    EnoughNoise,
    Charged,
    AbortChangesNothing,
    EveryRoundEnds,
    Recovers,
)
# Where one event breaks two invariants, the earlier is the one reported.
_FIRST = "exact-sum", "one-set", "min-clients", "counted-once", "one-share-each"


def invariants_with(of_protocol: Iterable[type[Invariant]]) -> dict[str, type[Invariant]]:
    """Returns the built-in invariants by name: the general ones, and a protocol's beside them or in their place."""
    by_name = {kind.name or kind.__name__: kind for kind in (*_GENERAL, *of_protocol)}
    return {name: by_name[name] for name in _FIRST if name in by_name} | by_name


def assert_invariants(
    scenario: Source,
    *,
    actors: Cast | None = None,
    invariants: Iterable[type[Invariant]] = (),
    skip: str | Iterable[str] = (),
    **arguments: Unpack[StudyArguments],
) -> None:
    """Raises `InvariantViolation` if the run breaks one of `invariants`, or a built-in one that is not in `skip`."""
    loaded, supplied = scenario_and_supplied(scenario, arguments)
    loaded = skipping(loaded, skip)
    judge(loaded, Judged.of(with_seeded_default(loaded), supplied), actors, invariants)


def skipping(scenario: Scenario, skip: str | Iterable[str]) -> Scenario:
    names = list(dict.fromkeys([*scenario.observe.skip_invariants, *([skip] if isinstance(skip, str) else skip)]))
    return load_scenario(scenario, {"observe.skip_invariants": names}) if skip else scenario


class Judged(NamedTuple):
    """This is what many runs under other faults can share. Its features come from sums by the built-in actors."""

    preparation: Preparation
    learning: LearningParts

    @classmethod
    def of(cls, scenario: Scenario, supplied: Supplied) -> "Judged":
        preparation = Preparation(scenario.model_copy(update={"actors": Actors()}), supplied)
        if preparation.statistics:
            run_blocking(preparation.take_statistics)
        return cls(preparation, preparation.learning())


def judge(
    scenario: Scenario,
    shared: Judged,
    actors: Cast | None,
    invariants: Iterable[type[Invariant]],
    watching: Iterable[Observer] = (),
) -> set[str]:
    """Returns the kinds of message that `KeepsTrust` could not read."""
    own = dict.fromkeys([*_custom_invariants(scenario), *invariants])
    built_in = _built_in_for(scenario, shared.learning.supplied)
    judges, preparation = [*watching, *built_in, *(kind() for kind in own)], shared.preparation
    try:
        if preparation.statistics:
            run_blocking(partial(preparation.take_statistics, actors, judges, preparation.sums_under(scenario)))
        run_blocking(Simulation(scenario, shared.learning, judges, actors).run)
    except StalledError as stall:
        if EveryRoundEnds.name not in scenario.observe.skip_invariants:
            raise InvariantViolation(EveryRoundEnds.name, stall.round, str(stall)) from None
    return {kind for each in built_in if isinstance(each, KeepsTrust) for kind in each.unread}


def invariants_named_by(scenario: Scenario, supplied: Supplied) -> list[Observer]:
    built_in = _built_in_for(scenario, supplied) if scenario.observe.invariants else []
    judges = [*built_in, *(kind() for kind in _custom_invariants(scenario))]
    return [FailingRound(), *judges] if judges else []


def _built_in_for(scenario: Scenario, supplied: Supplied) -> list[Observer]:
    own = [KeepsTrust] * has_trait(scenario, OWN_PROTOCOL)
    kinds = invariants_with([*protocol_class(scenario, supplied).invariants, *own])
    known = [*kinds, WithinMaxNorm.name]
    for name in (each for each in scenario.observe.skip_invariants if each not in known):
        raise InputError(
            f"There is no invariant {name!r} to skip.{did_you_mean(name, known)} This scenario has: {', '.join(known)}."
        )
    judges = _judges_among(kinds.values(), scenario)
    if not scenario.federation.buffer:
        return judges
    synchronous = unchecked_copy(scenario, {"federation.buffer": None})
    outside = _judges_among(invariants_with(protocol_class(synchronous, supplied).invariants).values(), scenario)
    return [*(_During(False, each) for each in outside), *(_During(True, each) for each in judges)]


def _judges_among(declared: Iterable[type[Invariant]], scenario: Scenario) -> list[Observer]:
    """Beside cheats, they judge what honest parties do, and what the protocol still promises."""
    cheaters, skipped = scenario.cheaters(), scenario.observe.skip_invariants
    kinds = [kind for kind in declared if kind.name not in skipped]
    if PARAMETER_SERVER in cheaters:
        kinds = [kind for kind in kinds if not kind._trusts_parameter_server]
    if can_push_sums(scenario) or scenario.defences.aggregate:
        kinds = [kind for kind in kinds if kind is not ExactSum]
    see_all = ExactSum, Recovers, KeepsTrust
    judges: list[Observer] = [
        _BlindTo(cheaters, kind()) if cheaters and kind not in see_all else kind() for kind in kinds
    ]
    # One bad server decides whom the proofs admit, and a client that alters its messages is not seen in its update.
    is_visible = all(each.role == "client" and not each.mode.is_arbitrary for each in scenario.adversaries)
    if scenario.defences.max_norm and is_visible and WithinMaxNorm.name not in skipped:
        judges.append(WithinMaxNorm())
    return judges


class _BlindTo(Observer):
    """This shows an invariant nothing that the cheaters send or report, but for how each round ends."""

    _sees_every_sum = True

    def __init__(self, cheaters: set[str], invariant: Observer) -> None:
        self._cheaters, self._invariant = cheaters, invariant

    def started(self, simulation: Any) -> None:
        self._invariant.started(simulation)

    def sent(self, envelope: Envelope) -> None:
        if envelope.sender not in self._cheaters:
            self._invariant.sent(envelope)

    def delivered(self, envelope: Envelope) -> None:
        self._invariant.delivered(envelope)

    def lost(self, envelope: Envelope, reason: str) -> None:
        self._invariant.lost(envelope, reason)

    def crashed(self, actor: str, round: int) -> None:
        self._invariant.crashed(actor, round)

    def measured(self, actor: str, event: object) -> None:
        if actor not in self._cheaters or isinstance(event, Outcome):
            self._invariant.measured(actor, event)

    def round_ended(self, record: dict[str, Any]) -> None:
        self._invariant.round_ended(record)


class _During(_BlindTo):
    """This shows an invariant either training or the other sums, which are synchronous even where rounds are not."""

    def __init__(self, training: bool, invariant: Observer) -> None:
        super().__init__(set(), invariant)
        self._is_for_training, self._own = training, invariant

    def started(self, simulation: Any) -> None:
        self._invariant = self._own if isinstance(simulation, Simulation) == self._is_for_training else Observer()
        super().started(simulation)


def _custom_invariants(scenario: Scenario) -> list[type[Invariant]]:
    return [load_subclass(each, "observe.own_invariants", Invariant) for each in scenario.observe.own_invariants]
