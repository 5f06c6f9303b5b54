"""Makes the two worlds from a real round's updates, and shares them afresh for each trial."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.learning.clipped_sums import Batch
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.threats.view import Truth

# Further values would only repeat the game.
_MOST_VALUES = 4
_GRID_BITS = 30


class Dealt(NamedTuple):
    players: tuple[str, ...]
    scheme: Scheme | None
    """For one trial's values."""
    held_by: dict[int | None, Any]
    """[trial, player, value] for each server, and under None for the updates themselves."""


class Dealer:
    def __init__(self, simulation: Simulation, truth: Truth, worlds: Ints) -> None:
        """`worlds` has a 0 or a 1 for each trial."""
        self._setup, self._executor, self._truth, self._worlds = simulation.setup, simulation.executor, truth, worlds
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
        with self._executor.acting_for(clients) as steps:
            by_trial = [
                steps.share(encoded, scheme, Batch(clients, trial, self._setup.first_weights, None))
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
