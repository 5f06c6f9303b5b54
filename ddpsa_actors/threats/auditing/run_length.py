"""A user's mechanism in the audit draws at the run's own length, since its law may depend on that."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, NoiseRequest
from ddpsa_actors.privacy.stages import UpdateLayout


def at_run_length(mechanism: Mechanism, run: UpdateLayout, audit: UpdateLayout) -> Mechanism:
    """Returns it for the audit's layout. Each group there is filled from that group of as many real draws as it takes.

    A group that needs only part of a draw takes other places of it in each round, so that none goes untested.
    """
    spans = [_spans(layout) for layout in (run, audit)]
    pairs = [(np.arange(run.length)[real], np.arange(audit.length)[tiled]) for real, tiled in zip(*spans, strict=True)]
    draws = max(-(-len(tiled) // len(real)) for real, tiled in pairs)
    like = np.concatenate([np.full(len(real), tiled[0]) for real, tiled in pairs])

    def filled(draw: Callable[[NoiseRequest], Any], request: NoiseRequest) -> Any:
        requests = (request._replace(purpose=f"{request.purpose}/{n}", length=run.length) for n in range(draws))
        rows = np.stack([draw(each) for each in requests], axis=1)
        return np.hstack([_cut(rows[:, :, real], len(tiled), request.round) for real, tiled in pairs])

    def draw_steps(request: NoiseRequest, scales: Floats, parts: int) -> Ints:
        return filled(lambda each: mechanism.draw_steps(each, scales[like], parts), request)

    other = copy.copy(mechanism)
    vars(other).update(
        draw=lambda request: filled(mechanism.draw, request),
        draw_part=lambda request, parts: filled(lambda each: mechanism.draw_part(each, parts), request),
        draw_steps=draw_steps,
    )
    return other


def _spans(layout: UpdateLayout) -> list[slice]:
    votes = [slice(layout.values, layout.length)] if layout.has_votes else []
    return [*(group.span for group in layout.groups), *votes]


def _cut(rows: Any, length: int, round: int) -> Any:
    """Takes [actors, draws, values], and returns [actors, length]."""
    if length < rows.shape[2]:
        return rows[:, 0, (round * length + np.arange(length)) % rows.shape[2]]
    return rows.reshape(len(rows), -1)[:, :length]
