"""The coalition's side of the game: what it makes of each trial, and its guess of the world."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.threats.elimination import Form, consequences, evaluate
from ddpsa_actors.threats.secrecy_game.dealer import Dealt


class Feature(NamedTuple):
    """One number in each trial."""

    runs: int
    """How often neighbouring trials are of one world, among those to train on."""
    values: Floats


class Guesser:
    """For one deal. Coalitions share most of what they see, so each observation is weighed once."""

    def __init__(self, dealt: Dealt, worlds: Ints) -> None:
        self._dealt, self._worlds = dealt, worlds
        # Laid end to end, the values of all trials are one long secret.
        self._scheme = dealt.scheme and replace(dealt.scheme, length=len(worlds) * dealt.scheme.length)
        self._weighed: dict[Form, tuple[Any, Feature]] = {}

    def right_guesses(self, forms: tuple[Form, ...]) -> int:
        """Trains on the first half of the trials, and guesses for each other trial the world of the nearest one."""
        half, worlds = len(self._worlds) // 2, self._worlds
        feature = max(
            self._features(forms), key=lambda each: each.runs, default=Feature(0, np.zeros(len(worlds)))
        ).values
        order = np.argsort(feature[:half], kind="stable")
        known_values, known_worlds = feature[order], worlds[order]
        midpoints = (known_values[1:] + known_values[:-1]) / 2
        guesses = known_worlds[np.searchsorted(midpoints, feature[half:])]
        return int((guesses == worlds[half:]).sum())

    def _features(self, forms: tuple[Form, ...]) -> Iterator[Feature]:
        """Of every value seen, all that follows from them, and each partial opening."""
        for form in forms:
            if form not in self._weighed:
                self._weighed[form] = (vector := _observed(form, self._dealt, self._scheme)), self._most_telling(vector)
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
