"""The clipped sum by this project, and the plain backward pass that is its floor."""

import numpy as np
from torch.nn import functional

from benchmarks.contender import Work, repeating
from benchmarks.workloads import task_named
from ddpsa_actors.learning.clipped_sums import clipped_sums
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.losses import cross_entropy
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.scenario.tables import Clipping
from ddpsa_actors.simulation.assembly.mechanisms import rule_from


def plain_backward(kind: str) -> Work:
    model, x, y = task_named(kind)

    def step() -> None:
        model.zero_grad()
        functional.cross_entropy(model(x), y, reduction="sum").backward()

    return repeating(step)


def median_per_layer(kind: str) -> Work:
    return _clipped_sum(kind, "median", "layer", 1, None)


def flat_l2(kind: str) -> Work:
    return _clipped_sum(kind, "static", "model", 2, np.ones(1))


def _clipped_sum(kind: str, method: str, per: str, order: int, bounds: np.ndarray | None) -> Work:
    model, x, y = task_named(kind)
    engine = GradientEngine(model, cross_entropy, x, y, spare_bytes=2e9)
    clipper = Clipper(rule_from(Clipping(method=method)), tuple(engine.layout.groups(per)), order)
    weights, sizes = engine.layout.weights(), np.array([len(x)])
    return repeating(lambda: clipped_sums(engine, clipper, weights, (x, y), sizes, bounds).sums[0])
