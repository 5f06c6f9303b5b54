"""Who cheated in a round, and what the defences found."""

from collections.abc import Sequence
from typing import Any

from ddpsa_actors.cheats.cheat import Cheats
from ddpsa_actors.federation.events import Caught, Outcome, SatOut
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Collector
from ddpsa_actors.scenario.names import index_of


class CheatWatch(Collector):
    def __init__(self, setup: Setup, cheats: Cheats) -> None:
        self._setup, self._cheats, self._cheaters = setup, cheats.all, setup.scenario.cheaters()
        self._forget()

    def _forget(self) -> None:
        self._acted: set[int] = set()
        self._caught: list[Caught] = []
        self._sat_out: list[str] = []

    def started(self, simulation: Any) -> None:
        self._screen = simulation.screen

    def sent_together(self, envelopes: Sequence[Envelope]) -> None:
        round = self._screen.latest.round
        for sender, _, message, _, _ in (each for each in envelopes if each[0] in self._cheaters):
            for number, cheat in enumerate(self._cheats):
                is_its_doing = message.round == round and isinstance(message, cheat.shows_in)
                if is_its_doing and sender in cheat.settings.actors and cheat.settings.holds_in(round):
                    self._acted.add(number)

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Caught):
            self._caught.append(event)
        elif isinstance(event, SatOut):
            self._sat_out.append(actor)

    def close_round(self, outcome: Outcome) -> dict[str, Any]:
        caught = [each for each in self._caught if each.round == outcome.round]
        accused = {each.defence: list(each.accused) for each in caught}
        self._acted = {each for each in self._acted if self._cheats[each].settings.target in (None, *outcome.cohort)}
        found: dict[str, Any] = {"caught": dict(sorted(accused.items()))}
        if self._cheats:
            found |= {
                "cheated": sorted(self._acted),
                "isolated": self._isolated(outcome),
                "sat_out": sorted(self._sat_out, key=index_of),
            }
        self._forget()
        return found

    def _isolated(self, outcome: Outcome) -> list[str]:
        return []
