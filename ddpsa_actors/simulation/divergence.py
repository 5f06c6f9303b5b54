"""Tells a run that diverged from one that only learned little."""

import numpy as np

from ddpsa_actors.arrays import Floats

_WORSE = 10
NOT_FINITE = "The run diverged: its weights are not finite. Lower training.learning_rate."


def divergence(weights: Floats, first_loss: float | None, last_loss: float | None) -> str | None:
    """A sentence, if it did. A loss is None where it is not finite."""
    if not np.isfinite(weights).all():
        return NOT_FINITE
    if first_loss is None or (last_loss is not None and last_loss <= first_loss + (_WORSE - 1) * abs(first_loss)):
        return None
    end = "one that is not finite" if last_loss is None else f"{last_loss:.3g}"
    return (
        f"The run diverged: its loss went from {first_loss:.3g} to {end}. Lower training.learning_rate, or the noise "
        "of each round."
    )
