"""The secrecy game: can a coalition tell apart two worlds that have the same aggregate?

In one world an amount has moved from one outsider's update to another's. Each trial shares the
updates afresh with the client's own code, and shows the coalition what it saw in a real round.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.threats.confidence import rate_at_least, rate_at_most
from ddpsa_actors.threats.elimination import Form, consequences, evaluate
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.view import Truth

# Further clients would only add masks, and further values only repeat the game.
_PLAYERS = 8
_VALUES = 4


@dataclass(frozen=True)
class GameResult:
    advantage: float
    """Twice the rate of right guesses, less one: 0 is chance and 1 is certainty."""
    interval: tuple[float, float]
    trials: int


class SecrecyGame:
    def __init__(self, simulation: Simulation, truth: Truth, miss_chance: float) -> None:
        self._simulation, self._truth, self._miss_chance = simulation, truth, miss_chance
        setup = simulation.setup
        self._length = min(_VALUES, setup.plan.length)
        self._scheme = setup.scheme and replace(setup.scheme, length=self._length)
        self._trials = simulation.scenario.probe.trials
        # The first half trains the guesser and the second scores it.
        self._worlds = setup.streams.generator("secrecy-game").integers(2, size=2 * self._trials)
        self._deal = lru_cache(maxsize=4)(self._deal_shares)

    def play(self, knowledge: Knowledge) -> GameResult | None:
        """None if no round had two outsiders, for then the aggregate allows one world only."""
        round, players = self._most_revealing_round(knowledge)
        if len(players) < 2:
            return None
        dealt = self._deal(round, players)
        # The coalition subtracts its own members from every sum.
        trimmed = (
            Form(form.server, tuple(client for client in form.clients if client in players))
            for form in knowledge.observations.get(round, ())
        )
        forms = tuple(dict.fromkeys(form for form in trimmed if form.clients))
        right = _right_guesses(self._features(forms, players, dealt), self._worlds)
        low, high = (bound(right, self._trials, self._miss_chance / 2) for bound in (rate_at_least, rate_at_most))
        return GameResult(2 * right / self._trials - 1, (2 * float(low) - 1, 2 * float(high) - 1), self._trials)

    def _most_revealing_round(self, knowledge: Knowledge) -> tuple[int, tuple[str, ...]]:
        """With its outsiders, the exposed and the included ones first."""
        rounds = []
        for round, outcome in self._truth.outcomes.items():
            outsiders = [client for client in outcome.cohort if client not in knowledge.view.members]
            outsiders.sort(
                key=lambda client: ((client, round) not in knowledge.updates, client not in outcome.included)
            )
            is_exposed = bool(outsiders) and (outsiders[0], round) in knowledge.updates
            # Unless one is exposed anyway, the pair must be on one side of the sum, or the worlds' sums differ.
            sides = {client in outcome.included for client in outsiders[:2]}
            is_playable = len(outsiders) > 1 and (is_exposed or len(sides) == 1)
            rank = is_playable, is_exposed, len(knowledge.observations.get(round, ()))
            rounds.append((rank, round, tuple(outsiders[: _PLAYERS if is_playable else 0])))
        return max(rounds)[1:]

    def _deal_shares(self, round: int, players: tuple[str, ...]) -> dict[int | None, Any]:
        """[trial, player, value] for each server, and under None for the updates themselves."""
        setup, scheme = self._simulation.setup, self._scheme
        silent = np.zeros(self._length)
        real = np.array([self._truth.noisy.get((client, round), silent)[: self._length] for client in players]) / 2
        # Halved, so that the move cannot leave the encoding's range; on a grid, so that rounding moves no sum.
        move = np.zeros(real.shape)
        move[:2] = np.array([[1], [-1]]) * (np.abs(real).max() or 1.0)
        if scheme is None:
            grid = 2.0 ** (np.frexp(move[0, 0])[1] - 30)
            real, move = (np.round(each / grid) * grid for each in (real, move))
            return {None: np.array([real, real + move])[self._worlds]}
        secrets = setup.encoding.encode(real)
        by_trial = np.array([secrets, scheme.ring.add(secrets, setup.encoding.encode(move))])[self._worlds]
        indices = [index_of(client) for client in players]
        shares = [
            self._simulation.steps.share(encoded, scheme, Batch(indices, trial, setup.first_weights, None))
            for trial, encoded in enumerate(by_trial, start=1)
        ]
        dealt: dict[int | None, Any] = {None: by_trial}
        for server in range(scheme.servers):
            dealt[server] = np.array([[scheme.expand(share) for share in trial[server]] for trial in shares])
        return dealt

    def _features(self, forms: tuple[Form, ...], players: tuple[str, ...], dealt: dict[int | None, Any]) -> Floats:
        """[features, trials]: every value seen, all that follows from them, and each partial opening."""
        trials = len(self._worlds)
        scheme = self._scheme and replace(self._scheme, length=trials * self._length)
        seen = []
        for server, clients in forms:
            terms = [dealt[server][:, players.index(client)].ravel() for client in clients]
            seen.append(scheme.add(terms) if scheme else np.sum(terms, axis=0))
        vectors = seen + [evaluate(each, seen, scheme) for each in consequences(forms, self._scheme)]
        for player in players[:2]:
            held = {form.server: value for form, value in zip(forms, seen, strict=True) if form.clients == (player,)}
            if scheme and (shares := {server: value for server, value in held.items() if server is not None}):
                vectors.append(scheme.open_partly(shares))
        numbers = [scheme.ring.to_signed(each) if scheme else each for each in vectors] or [np.zeros(trials)]
        return np.hstack([each.reshape(trials, -1) for each in numbers], dtype=float).T


def _right_guesses(features: Floats, worlds: Any) -> int:
    """Picks the feature whose neighbours agree best in training, then guesses the nearest trial's world."""
    half = len(worlds) // 2
    ordered_worlds = worlds[np.argsort(features[:, :half], axis=1, kind="stable")]
    best = (ordered_worlds[:, 1:] == ordered_worlds[:, :-1]).sum(axis=1).argmax()
    known = np.sort(features[best, :half])
    nearest = np.searchsorted((known[1:] + known[:-1]) / 2, features[best, half:])
    return int((ordered_worlds[best, nearest] == worlds[half:]).sum())
