"""What parties that cheat take from a guarantee. The noise stays that of the honest protocol."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ddpsa_actors.scenario.modes import SECRET_SUM
from ddpsa_actors.scenario.names import PARAMETER_SERVER, role_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import has_trait

_SWAMPING_FACTOR = 1e6


@dataclass(frozen=True)
class Cheating:
    clients: frozenset[str] = frozenset()
    """No guarantee covers these."""
    colluders: frozenset[str] = frozenset()
    """Their noise cannot be counted on, or they may put what they know into the models. They join every observer."""
    isolates: bool = False
    """Whether the parameter server may make everyone else's noise vanish."""
    asks_twice: bool = False
    """Whether it may ask different servers for different sets."""
    picks_cohorts: bool = False
    """Whether it may invite a client out of turn."""
    shows_cohorts: bool = False
    """Whether a client may arrange to be in a sum just when another was not sampled."""
    swamps: bool = False
    """Whether an unshared update may be so large that floating point loses the noise beside it."""
    pushes_sums: bool = False
    """Whether a released sum may lie anywhere in the ring."""
    servers: int = 0
    """The number of servers in all."""

    def count(self, role: str) -> int:
        return sum(role_of(name) == role for name in self.colluders)

    def could_open_two_sums(self, threshold: int, colluding_servers: int) -> bool:
        """Two groups of servers need overlap only in colluders."""
        return threshold > 0 and 2 * threshold - colluding_servers <= self.servers

    def notes(self) -> Iterator[str]:
        if self.colluders:
            yield f"Cheats count among those who collude with every observer: {_listed(self.colluders)}."
        if self.clients:
            yield f"Epsilon covers the honest clients alone. None holds for {_listed(self.clients)}."


def _listed(names: frozenset[str]) -> str:
    first = sorted(names, key=lambda name: (len(name), name))[:8]
    return ", ".join(first) + (f" and {len(names) - len(first):,} more" if len(names) > len(first) else "")


def cheating_in(scenario: Scenario) -> Cheating | None:
    if not (adversaries := scenario.adversaries):
        return None
    parameter_servers = [each for each in adversaries if each.role == PARAMETER_SERVER]
    # Other weights alone leave everyone's noise in the sum. Other bounds or keys need not.
    changes_bounds = any(each.mode.is_arbitrary or each.factor not in (None, 1) for each in parameter_servers)
    factors = math.prod(
        max(1.0, abs(each.factor or 10)) for each in adversaries if "factor" in each.mode.reads
    )  # They may be layered.
    is_huge = factors > _SWAMPING_FACTOR  # Floating point may then lose the cheat's own noise.
    is_oversized = is_huge or any(each.mode.is_arbitrary for each in adversaries)
    # Under a norm bound, a scaled update is accepted just when its noise happens to shorten it.
    loses_noise = is_huge or bool(scenario.defences.max_norm)
    colluders = (each for each in adversaries if each.mode.colludes or (loses_noise and "factor" in each.mode.reads))
    return Cheating(
        clients=frozenset(scenario.cheaters("client")),
        colluders=frozenset(name for each in colluders for name in each.actors),
        isolates=changes_bounds and not scenario.defences.same_model,
        asks_twice=any(each.mode.is_arbitrary or each.mode.asks_twice for each in parameter_servers),
        picks_cohorts=any(each.mode.is_arbitrary for each in parameter_servers),
        shows_cohorts=any(each.mode.is_arbitrary for each in adversaries if each.role == "client"),
        swamps=is_oversized and not has_trait(scenario, SECRET_SUM),
        pushes_sums=can_push_sums(scenario),
        servers=scenario.servers,
    )


def can_push_sums(scenario: Scenario) -> bool:
    """Says whether a sum that is released may be other than that of the honest protocol's updates, by any amount."""
    servers = scenario.cheaters("server")
    is_checked = scenario.defences.verify_sums and (len(servers) == 1 or not scenario.sharing.threshold)
    others = (each.mode for each in scenario.adversaries if each.role != "server")
    return bool(servers and not is_checked) or any(each.is_arbitrary or "factor" in each.reads for each in others)


def unverified_cheats(scenario: Scenario) -> list[str]:
    """A parameter server also chooses the cohorts, and can weigh clients by asking for many sets."""
    parameter_servers = (
        each for each in scenario.adversaries if each.role == PARAMETER_SERVER and each.mode.is_arbitrary
    )
    return [each.name for each in parameter_servers]
