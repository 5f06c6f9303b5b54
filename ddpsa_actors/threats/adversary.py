"""The user's own attack, and its score against the truth."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ddpsa_actors.errors import RunError, describe
from ddpsa_actors.learning.inputs import rows_of_values
from ddpsa_actors.scenario.names import client_name
from ddpsa_actors.threats.attacks.inversion import score_records
from ddpsa_actors.threats.attacks.side_information import SideInformation, normalised
from ddpsa_actors.threats.view import ClientRound, Truth, View


class Adversary:
    """An adversary is your own attack on a coalition's view. Override either method, and pass the class to `probe`.

    Each coalition gets a new instance, and guesses about its own members are not scored.
    """

    def guess_updates(self, view: View) -> Mapping[ClientRound, ArrayLike]:
        """Returns guesses of noisy updates by (client, round), each with the [length] values of an update."""
        return {}

    def guess_records(self, view: View) -> Mapping[str, ArrayLike]:
        """Returns guesses of training records by client, each as [records, ...] in the shape that the model takes."""
        return {}


def score_adversary(
    kind: type[Adversary], view: View, truth: Truth, side: Callable[[], SideInformation]
) -> dict[str, Any]:
    try:
        adversary = kind()
        updates = {key: np.asarray(guess, float) for key, guess in adversary.guess_updates(view).items()}
        records = {client: np.asarray(guess, float) for client, guess in adversary.guess_records(view).items()}
    except Exception as error:
        raise RunError(f"{kind.__name__} failed on the view of {list(view.members)}: {describe(error)}") from error
    scores: dict[str, Any] = {"updates": _score_updates(updates, view, truth), "records": {}}
    for client, guesses in records.items():
        size = rows_of_values(side().reference[0]).shape[1]
        if client not in map(client_name, range(len(view.record_counts))) or not guesses.size or guesses.size % size:
            raise RunError(f"guess_records must map a client's name to records of {size} values; {client!r} does not.")
        if client not in view.members:
            scores["records"][client] = score_records(side(), client, guesses.reshape(-1, size))[0]
    return scores


def _score_updates(guesses: dict[ClientRound, Any], view: View, truth: Truth) -> dict[str, Any] | None:
    """Scores by cosine similarity. Chance is the similarity to the other outsiders' updates of the same round."""
    scores, chances, exact = [], [], 0
    for key, guess in guesses.items():
        if key not in truth.noisy or guess.shape != truth.noisy[key].shape or not np.isfinite(guess).all():
            raise RunError(
                f"guess_updates: {key!r} is no (client, round) with an update of {guess.size} finite values."
            )
        if key[0] in view.members:
            continue
        others = [
            update
            for (client, round), update in truth.noisy.items()
            if round == key[1] and client != key[0] and client not in view.members
        ]
        scores.append(normalised(guess) @ normalised(truth.noisy[key]))
        chances.append(float(np.mean(normalised(np.array(others)) @ normalised(guess))) if others else 0.0)
        exact += np.allclose(guess, truth.noisy[key], 1e-12, view.encoding.step * len(view.record_counts))
    if not scores:
        return None
    return {"guesses": len(scores), "exact": exact, "score": float(np.mean(scores)), "chance": float(np.mean(chances))}
