"""The coalition's side of the game: what it makes of each trial, and its guess of the world."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.threats.elimination import Form, consequences, evaluate
from ddpsa_actors.threats.secrecy_game.dealer import Dealt


def features_of(forms: tuple[Form, ...], dealt: Dealt) -> Floats:
    """[features, trials]: every value seen, all that follows from them, and each partial opening."""
    trials = len(dealt.held_by[None])
    # Laid end to end, the values of all trials are one long secret.
    scheme = dealt.scheme and replace(dealt.scheme, length=trials * dealt.scheme.length)
    seen = {form: _observed(form, dealt, scheme) for form in forms}
    vectors = [*seen.values()]
    vectors += [evaluate(each, [*seen.values()], scheme) for each in consequences(forms, dealt.scheme)]
    if scheme:
        vectors += _partial_openings(seen, dealt.players[:2], scheme)
        vectors = [scheme.ring.to_signed(each) for each in vectors]
    return np.hstack([each.reshape(trials, -1) for each in vectors or [np.zeros(trials)]], dtype=float).T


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


def right_guesses(features: Floats, worlds: Ints) -> int:
    """Trains on the first half of the trials, and guesses for each other trial the world of the nearest one."""
    half = len(worlds) // 2
    feature = features[_most_telling(features[:, :half], worlds[:half])]
    order = np.argsort(feature[:half], kind="stable")
    known_values, known_worlds = feature[order], worlds[order]
    midpoints = (known_values[1:] + known_values[:-1]) / 2
    guesses = known_worlds[np.searchsorted(midpoints, feature[half:])]
    return int((guesses == worlds[half:]).sum())


def _most_telling(features: Floats, worlds: Ints) -> int:
    """The feature along which neighbouring trials are most often of one world."""
    in_order = worlds[np.argsort(features, axis=1, kind="stable")]
    return int((in_order[:, 1:] == in_order[:, :-1]).sum(axis=1).argmax())
