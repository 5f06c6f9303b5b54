"""The secrecy game asks whether a coalition can tell apart two worlds that have the same aggregate.

In one world an amount has moved from one outsider's update to another's. Each trial shares the updates afresh with
the client's own code, and shows the coalition what it saw in a real round.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.federation.events import Outcome
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.threats.elimination import Form, consequences, evaluate
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.rates import rate_at_least, rate_at_most
from ddpsa_actors.threats.view import Tape

# Further values would only repeat the game.
_MOST_VALUES = 4
_GRID_BITS = 30
# Further clients would only add masks.
_MOST_PLAYERS = 8


class Dealt(NamedTuple):
    players: tuple[str, ...]
    scheme: Scheme | None
    """The scheme for one trial's values."""
    held_by: dict[int | None, Any]
    """[trial, player, value] for each server, and under None for the updates themselves."""


class Dealer:
    def __init__(self, tape: Tape, worlds: Ints) -> None:
        """`worlds` has a 0 or a 1 for each trial."""
        self._setup, self._executor, self._truth, self._worlds = tape.setup, tape.parties.executor, tape.truth, worlds
        self._length = min(_MOST_VALUES, self._setup.plan.length)

    def deal(self, round: int, players: tuple[str, ...]) -> Dealt:
        real, move = self._updates_and_move(round, players)
        if self._setup.scheme is None:
            real, move = _on_one_grid(real, move)
            return Dealt(players, None, {None: np.array([real, real + move])[self._worlds]})
        scheme, encode = replace(self._setup.scheme, length=self._length), self._setup.encoding.encode_each
        secrets = np.array([encode(real), scheme.ring.add(encode(real), encode(move))])[self._worlds]
        return Dealt(players, scheme, {None: secrets, **self._shares_of(secrets, scheme, players)})

    def _updates_and_move(self, round: int, players: tuple[str, ...]) -> tuple[Floats, Floats]:
        silent = np.zeros(self._length)
        updates = np.array([self._truth.noisy.get((client, round), silent)[: self._length] for client in players])
        halved = updates / 2  # So that the move cannot leave the encoding's range.
        amount, move = np.abs(halved).max() or 1.0, np.zeros(halved.shape)
        amount = max(amount, self._setup.encoding.step) if self._setup.plan.lattice else amount
        move[0], move[1] = amount, -amount
        return halved, move

    def _shares_of(self, secrets: Words, scheme: Scheme, players: tuple[str, ...]) -> dict[int | None, Words]:
        clients = [index_of(client) for client in players]
        if self._executor.is_built_in:  # The same masks, for all trials in one call.
            words = [
                self._setup.streams.words("mask", clients, trial + 1, scheme.random_words)
                for trial in range(len(secrets))
            ]
            together = scheme.split(secrets.reshape(-1, scheme.length), np.concatenate(words))
            return {
                server: np.array(list(map(scheme.expand, shares))).reshape(secrets.shape)
                for server, shares in enumerate(together)
            }
        with self._executor.acting_for(clients) as stages:
            by_trial = [
                stages.steps.share(encoded, scheme, Batch(clients, trial, self._setup.first_weights, None))
                for trial, encoded in enumerate(secrets, start=1)
            ]
        return {
            server: np.array([[scheme.expand(share) for share in shares[server]] for shares in by_trial])
            for server in range(scheme.servers)
        }


def _on_one_grid(updates: Floats, move: Floats) -> tuple[Floats, Floats]:
    """Floats on a coarse grid add exactly, so that rounding does not tell the worlds' sums apart."""
    step = 2.0 ** (np.frexp(move.max())[1] - _GRID_BITS)
    return np.round(updates / step) * step, np.round(move / step) * step


class Feature(NamedTuple):
    """This is one number in each trial."""

    runs: int
    """How often neighbouring trials are of one world, among those to train on."""
    values: Floats


class Guesser:
    """A guesser plays one sharing of the two worlds.

    Coalitions see much the same, so each observation is weighed once.
    """

    def __init__(self, dealt: Dealt, worlds: Ints) -> None:
        self._dealt, self._worlds = dealt, worlds
        # Laid end to end, the values of all trials are one long secret.
        self._scheme = dealt.scheme and replace(dealt.scheme, length=len(worlds) * dealt.scheme.length)
        self._weighed: dict[Form, tuple[Any, Feature]] = {}

    def right_guesses(self, forms: tuple[Form, ...]) -> int:
        """Trains on the first half of the trials, and guesses for each other trial the world of the nearest one."""
        half, worlds = len(self._worlds) // 2, self._worlds
        blind = Feature(0, np.zeros(len(worlds)))
        feature = max(self._features(forms), key=lambda each: each.runs, default=blind).values
        order = np.argsort(feature[:half], kind="stable")
        known_values, known_worlds = feature[order], worlds[order]
        midpoints = (known_values[1:] + known_values[:-1]) / 2
        guesses = known_worlds[np.searchsorted(midpoints, feature[half:])]
        return int((guesses == worlds[half:]).sum())

    def _features(self, forms: tuple[Form, ...]) -> Iterator[Feature]:
        """Yields the features of every value seen, of all that follows from them, and of each partial opening."""
        for form in forms:
            if form not in self._weighed:
                vector = _observed(form, self._dealt, self._scheme)
                self._weighed[form] = vector, self._most_telling(vector)
            yield self._weighed[form][1]
        seen = {form: self._weighed[form][0] for form in forms}
        for each in consequences(forms, self._dealt.scheme):
            yield self._most_telling(evaluate(each, [*seen.values()], self._scheme))
        if self._scheme:
            yield from map(self._most_telling, _partial_openings(seen, self._dealt.players[:2], self._scheme))

    def _most_telling(self, vector: Any) -> Feature:
        signed, half = self._scheme.ring.to_signed(vector) if self._scheme else vector, len(self._worlds) // 2
        features = signed.reshape(len(self._worlds), -1).astype(float).T
        in_order = self._worlds[np.argsort(features[:, :half], axis=1, kind="stable")]
        runs = (in_order[:, 1:] == in_order[:, :-1]).sum(axis=1)
        return Feature(int(runs.max()), features[runs.argmax()].copy())


def _observed(form: Form, dealt: Dealt, scheme: Scheme | None) -> Any:
    terms = [dealt.held_by[form.server][:, dealt.players.index(client)].ravel() for client in form.clients]
    return scheme.add(terms) if scheme else np.sum(terms, axis=0)


def _partial_openings(seen: dict[Form, Any], players: tuple[str, ...], scheme: Scheme) -> Iterator[Words]:
    for player in players:
        own = {
            server: value for (server, clients), value in seen.items() if clients == (player,) and server is not None
        }
        if own:
            yield scheme.open_partly(own)


class _Candidate(NamedTuple):
    """Candidates are ordered so that the greatest gives the coalition its best chance."""

    is_playable: bool
    has_exposed_player: bool
    observations: int
    round: int
    players: tuple[str, ...]
    """The amount moves between the first two."""


def _candidate(knowledge: Knowledge, outcome: Outcome) -> _Candidate:
    def is_exposed(client: str) -> bool:
        return (client, outcome.round) in knowledge.updates

    outsiders = [client for client in outcome.cohort if client not in knowledge.view.members]
    if outcome.terms is not None:  # An amount can move unseen only between updates of one weight in one sum.
        outsiders = [client for client in outsiders if client in outcome.included]
    outsiders.sort(key=lambda client: (not is_exposed(client), client not in outcome.included))
    pair = outsiders[:2]
    has_exposed = any(map(is_exposed, pair))
    # Unless one is exposed anyway, the pair must be on one side of the sum, or the worlds' sums differ.
    is_on_one_side = len({client in outcome.included for client in pair}) == 1
    return _Candidate(
        is_playable=len(pair) == 2 and (has_exposed or is_on_one_side),
        has_exposed_player=has_exposed,
        observations=len(knowledge.observations.get(outcome.round, ())),
        round=outcome.round,
        players=tuple(outsiders[:_MOST_PLAYERS]),
    )


@dataclass(frozen=True)
class GameResult:
    advantage: float
    """Twice the rate of right guesses, less one: 0 is chance and 1 is certainty."""
    interval: tuple[float, float]
    trials: int


class SecrecyGame:
    def __init__(self, tape: Tape, miss_chance: float) -> None:
        self._truth, self._miss_chance = tape.truth, miss_chance
        self._trials = tape.setup.scenario.probe.trials
        # The first half trains the guesser and the second scores it.
        self._worlds = tape.setup.streams.generator("secrecy-game").integers(2, size=2 * self._trials)
        dealer, worlds = Dealer(tape, self._worlds), self._worlds
        self._guesser = lru_cache(maxsize=4)(lambda round, players: Guesser(dealer.deal(round, players), worlds))

    def play(self, knowledge: Knowledge) -> GameResult | None:
        """Returns None if no round had two outsiders, for then the aggregate allows one world only."""
        best = max(_candidate(knowledge, outcome) for outcome in self._truth.outcomes.values())
        if not best.is_playable:
            return None
        forms = _about_players(knowledge.observations.get(best.round, ()), best.players)
        right = self._guesser(best.round, best.players).right_guesses(forms)
        low, high = (bound(right, self._trials, self._miss_chance / 2) for bound in (rate_at_least, rate_at_most))
        return GameResult(2 * right / self._trials - 1, (2 * float(low) - 1, 2 * float(high) - 1), self._trials)


def _about_players(forms: Iterable[Form], players: tuple[str, ...]) -> tuple[Form, ...]:
    """The coalition subtracts its own members from every sum."""
    trimmed = (Form(form.server, tuple(client for client in form.clients if client in players)) for form in forms)
    return tuple(dict.fromkeys(form for form in trimmed if form.clients))
