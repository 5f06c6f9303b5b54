"""What parties that cheat take from a guarantee. The noise stays that of the honest protocol."""

from collections.abc import Iterator
from dataclasses import dataclass

from ddpsa_actors.scenario.names import role_of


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
    swamps: bool = False
    """Whether an unshared update may be so large that floating point loses the noise beside it."""
    pushes_sums: bool = False
    """Whether a released sum may lie anywhere in the ring."""
    servers: int = 0
    """In all."""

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
