"""Plays the game for one coalition.

In one world an amount has moved from one outsider's update to another's. Each trial shares the
updates afresh with the client's own code, and shows the coalition what it saw in a real round.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.threats.confidence import rate_at_least, rate_at_most
from ddpsa_actors.threats.elimination import Form
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.secrecy_game.dealer import Dealer
from ddpsa_actors.threats.secrecy_game.guesser import Guesser
from ddpsa_actors.threats.secrecy_game.players import most_revealing_round
from ddpsa_actors.threats.view import Truth


@dataclass(frozen=True)
class GameResult:
    advantage: float
    """Twice the rate of right guesses, less one: 0 is chance and 1 is certainty."""
    interval: tuple[float, float]
    trials: int


class SecrecyGame:
    def __init__(self, simulation: Simulation, truth: Truth, miss_chance: float) -> None:
        self._truth, self._miss_chance = truth, miss_chance
        self._trials = simulation.scenario.probe.trials
        # The first half trains the guesser and the second scores it.
        self._worlds = simulation.streams.generator("secrecy-game").integers(2, size=2 * self._trials)
        dealer, worlds = Dealer(simulation, truth, self._worlds), self._worlds
        self._guesser = lru_cache(maxsize=4)(lambda round, players: Guesser(dealer.deal(round, players), worlds))

    def play(self, knowledge: Knowledge) -> GameResult | None:
        """None if no round had two outsiders, for then the aggregate allows one world only."""
        round, players = most_revealing_round(knowledge, self._truth)
        if len(players) < 2:
            return None
        forms = _about_players(knowledge.observations.get(round, ()), players)
        right = self._guesser(round, players).right_guesses(forms)
        low, high = (bound(right, self._trials, self._miss_chance / 2) for bound in (rate_at_least, rate_at_most))
        return GameResult(2 * right / self._trials - 1, (2 * float(low) - 1, 2 * float(high) - 1), self._trials)


def _about_players(forms: Iterable[Form], players: tuple[str, ...]) -> tuple[Form, ...]:
    """The coalition subtracts its own members from every sum."""
    trimmed = (Form(form.server, tuple(client for client in form.clients if client in players)) for form in forms)
    return tuple(dict.fromkeys(form for form in trimmed if form.clients))
