"""Searches fault schedules around a scenario for a broken invariant, and shrinks what it finds."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Unpack

import hypothesis
import tomli_w
from hypothesis import HealthCheck, Phase, Verbosity

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.errors import InputError, InvariantViolation, RunError
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.keywords import takes
from ddpsa_actors.learning.supplied import StudyArguments, Supplied
from ddpsa_actors.presenting import Presentable
from ddpsa_actors.scenario.loading import Source, load_scenario, with_seeded_default
from ddpsa_actors.scenario.modes import CHEATS, SECRET
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import has_trait
from ddpsa_actors.scenario.user_code import reference_to
from ddpsa_actors.simulation.assembly.arguments import scenario_and_supplied
from ddpsa_actors.simulation.collectors.traffic import FailingRound
from ddpsa_actors.simulation.judging import Judged, judge, skipping
from ddpsa_actors.testing.strategies import shortened, troubled

_ROUNDS_AS_WRITTEN = 10


@dataclass(frozen=True)
class Violation:
    invariant: str
    round: int | None
    detail: str
    scenario: Scenario
    """The smallest scenario found that breaks it."""
    record: dict[str, Any] = field(repr=False)
    """The faults and the failing round's messages, as violation.json has them."""

    def to_toml(self) -> str:
        """Returns a scenario file on which `ddpsa run` meets the same violation."""
        header = f"# Breaks the invariant {self.invariant!r}. Replay it with `ddpsa run`.\n"
        if self.scenario.privacy.randomness == SECRET:
            header += "# It depends on secret draws, which differ in each run, so that may take several tries.\n"
        return header + tomli_w.dumps(self.scenario.settings())


@dataclass(frozen=True, repr=False)
class CheckReport(Presentable):
    """This is what `check` found: how many schedules it tried, and at most one violation, shrunk."""

    _view_name = "CheckView"

    examples: int
    """Schedules tried, up to the first that failed."""
    violations: list[Violation]
    unread: list[str] = field(default_factory=list)
    """The kinds of message of your protocol that are not linear, so that `keeps-trust` could not judge them."""

    @property
    def notes(self) -> list[str]:
        kinds = ", ".join(self.unread)
        return [f"Whether {kinds} leak is unknown: keeps-trust reads only linear messages."] * bool(kinds)

    @property
    def summary(self) -> dict[str, Any]:
        """Returns what `ddpsa check --json` prints, but for the files that the command writes."""
        keys = {"scenario": "faults", "messages": "messages"}
        found = [
            {"invariant": each.invariant, "round": each.round, "detail": each.detail}
            | {name: each.record[key] for key, name in keys.items()}
            for each in self.violations
        ]
        return {"examples": self.examples, "violations": found} | ({"unread": self.unread} if self.unread else {})


@takes(StudyArguments)
def check(
    scenario: Source,
    *,
    examples: int = 200,
    cheats: bool = False,
    devices: bool = False,
    actors: Cast | None = None,
    invariants: Iterable[type[Invariant]] = (),
    skip: str | Iterable[str] = (),
    on_example: Callable[[], None] = lambda: None,
    **arguments: Unpack[StudyArguments],
) -> CheckReport:
    """Searches fault schedules around a scenario for a broken invariant, and returns a `CheckReport`.

    It tries the scenario's own first rounds, then up to `examples` generated schedules, which the scenario's seed
    fixes. With `cheats`, each schedule has one party that alters, replays, withholds or invents messages. With
    `devices`, it has drawn devices and retries. `invariants` judge beside the built-in ones, of which `skip` names
    those to leave out. `on_example` is called for each schedule.
    """
    base, supplied = scenario_and_supplied(scenario, arguments)
    base = skipping(with_seeded_default(base), skip)  # So that the file of a violation replays it.
    if cheats:
        _require_room_for_cheats(base)
    supplied, own = supplied.read(base.training.memory_gb), list(invariants)
    shared = Judged.of(base, supplied)
    tried, found, unread = 0, list[Violation](), set[str]()

    def attempt(candidate: Scenario) -> None:
        nonlocal tried
        if not found:
            tried += 1
            on_example()
        if violation := _violation_in(candidate, shared, actors, own, unread):
            found[:] = [violation]
            raise _Found

    @hypothesis.seed(base.seed)
    @hypothesis.settings(
        max_examples=max(1, examples - 1),
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(troubled(base, len(shared.learning.record_counts), cheats, devices, protocol=supplied.protocol))
    def search(candidate: Scenario) -> None:
        attempt(candidate)

    with suppress(_Found):
        attempt(load_scenario(shortened(base, min(base.training.rounds, _ROUNDS_AS_WRITTEN))))
        if examples > 1:
            search()
    if not found:
        return CheckReport(tried, [], sorted(unread))
    smallest = _without_needless_trouble(found[0], partial(_violation_in, shared=shared, actors=actors, invariants=own))
    if shared.learning.key:  # No file may hold the search's key, so only seeded randomness is sure to replay it.
        seeded = load_scenario(smallest.scenario, {"privacy.randomness": "seeded"})
        again = _violation_in(seeded, Judged.of(seeded, supplied), actors, own)
        smallest = again if again and again.invariant == smallest.invariant else smallest
    return CheckReport(tried, [replace(smallest, scenario=_replayable(smallest.scenario, actors, own, supplied))])


def _require_room_for_cheats(scenario: Scenario) -> None:
    for trait, why in CHEATS["disrupt"].excludes.items():
        if has_trait(scenario, trait):
            raise InputError(f"--cheats cannot go with this scenario: {why}")
    if scenario.federation.buffer:
        raise InputError("--cheats cannot go with this scenario: the cheats are not built for buffered rounds.")


class _Found(Exception):
    """This tells Hypothesis that an example failed. It ends on the smallest, which is thus the last one kept."""


def _violation_in(
    scenario: Scenario,
    shared: Judged,
    actors: Cast | None,
    invariants: list[type[Invariant]],
    unread: set[str] | None = None,
) -> Violation | None:
    failing = FailingRound()
    try:
        kinds = judge(scenario, shared, actors, invariants, [failing])
        if unread is not None:
            unread |= kinds
    except RunError as error:
        record = failing.violation(error, scenario)
        round = error.round if isinstance(error, InvariantViolation) else None
        return Violation(record["invariant"], round, record["detail"], scenario, record)
    return None


def _without_needless_trouble(violation: Violation, attempt: Callable[[Scenario], Violation | None]) -> Violation:
    """Hypothesis shrinks only what it drew. This drops each fault and network key that the violation does not need."""
    for table in ("faults", "network"):
        for entry in list(violation.record["scenario"].get(table, ())):
            settings = violation.scenario.settings()
            if table == "faults":
                place = violation.record["scenario"][table].index(entry)
                settings[table] = settings[table][:place] + settings[table][place + 1 :]
            else:
                settings[table] = {key: value for key, value in settings[table].items() if key != entry}
            with suppress(InputError):
                again = attempt(load_scenario(settings))
                violation = again if again and again.invariant == violation.invariant else violation
    return violation


def _replayable(
    scenario: Scenario, actors: Cast | None, invariants: list[type[Invariant]], supplied: Supplied
) -> Scenario:
    """The scenario, naming the caller's classes wherever a file can name them."""
    roles = actors.replacements() if actors else {}
    named = {
        f"actors.{role}": reference_to(kind) for role, kind in roles.items() if scenario.servers or role != "server"
    }
    given = {"sharing.scheme": supplied.protocol, "training.algorithm": supplied.algorithm}
    named |= {key: reference_to(kind) for key, kind in given.items() if isinstance(kind, type)}
    own = [*scenario.observe.own_invariants, *filter(None, map(reference_to, invariants))]
    overrides = {key: value for key, value in (named | {"observe.own_invariants": own}).items() if value}
    return load_scenario(scenario, overrides | {"observe.invariants": True})
