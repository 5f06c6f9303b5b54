"""Training is the query whose contribution is a gradient, and whose use of the sum is one step of the optimizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Prepared
from ddpsa_actors.federation.private_sum import ClientSteps, ParameterServer, Stages
from ddpsa_actors.federation.query import Query
from ddpsa_actors.learning.algorithm import Procedure, ServerSide, joined, named
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.local_training import LocalSgd
from ddpsa_actors.learning.optimizer import GradientAt, Optimizer
from ddpsa_actors.privacy.clipping import Clipper, Group
from ddpsa_actors.privacy.ledger import TRAINING
from ddpsa_actors.privacy.noise import without_last_bits


@dataclass(frozen=True)
class Training(Query):
    """This is DP-SGD, in which a unit is a record and contributes its gradient at the round's weights.

    Under client-level privacy it is DP-FedAvg: a unit is a client, and contributes how far its local training went.
    """

    groups: tuple[Group, ...]
    optimizer: Optimizer
    name = TRAINING

    @property
    def weight(self) -> float:
        """Returns what a client multiplies its noisy sum by."""
        return 1.0

    def clipped(self, steps: ClientSteps, batch: Batch) -> Clipped:
        return steps.clip(batch)

    def use(self, parameter_server: ParameterServer, released: Floats) -> None:
        server, plan = parameter_server, parameter_server.plan
        units = server.setup.expected_units(server.included)  # The number that was drawn would give the sample away.
        if plan.guarantee.privacy.covers_all_rows and plan.guarantee.holds and server.bounds is not None:
            released = without_last_bits(released, self.weight * float(plan.scales(server.bounds).min()))
        self.step(server, server.expand_sum(released[: plan.layout.values]), units)
        server.weights_version += 1
        server.bounds = plan.next_bounds(server.bounds, released, units)

    def step(self, server: ParameterServer, total: Floats, units: float) -> None:
        server.weights = self.optimizer.step(server.weights, total / units, server.optimizer, server.round)

    def batches(self, learner: Learner, cohort: Batch, clipper: Clipper) -> Sequence[Batch]:
        """Cuts the cohort into batches for the executor, which changes no update."""
        return learner.begin_round(cohort, clipper)


@dataclass(frozen=True)
class TrainingByAlgorithm(Training):
    """A client contributes its update and the algorithm's further vectors, and the algorithm uses their sums."""

    procedure: Procedure

    @property
    def length_sent_back(self) -> int:
        return sum(self.procedure.sent_back.values())

    def step(self, server: ParameterServer, total: Floats, units: float) -> None:
        def stepped(weights: Floats, gradient: Floats) -> Floats:
            return self.optimizer.step(weights.astype(dtype), gradient, server.optimizer, server.round)

        procedure, dtype, of_model = self.procedure, server.weights.dtype, {"weights": len(server.weights)}
        weights, sent_back = named(server.weights, of_model)["weights"], named(server.sent_back, procedure.sent_back)
        side = ServerSide(server.round, server.setup.clients, units, weights, sent_back, server.kept, stepped)
        with procedure.fresh() as algorithm:
            algorithm.use_sums(side, named(total, procedure.sent))
        server.weights, server.kept = joined({"weights": side.weights}, of_model, "The model").astype(dtype), side.state
        sent = joined(side.sent_back, procedure.sent_back, "`sends_back`").astype(dtype)
        server.sent_back = sent if len(sent) else None


@dataclass(frozen=True)
class TrainingWithLocalSteps(Training):
    """Under record-level privacy, each local step is a noisy clipped sum of its own, and is charged.

    A batch is one client. It sends (start - end) times its number of records, and the mean of any votes.
    """

    sgd: LocalSgd
    sample_rate: float
    penalty: GradientAt | None

    @property
    def weight(self) -> float:
        return self.sgd.learning_rate / self.sample_rate  # Over a step size, it is the number of records.

    def noisy_update(self, stages: Stages, batch: Batch) -> Prepared:
        setup, sgd = stages.steps.setup, self.sgd
        parameters, step_size = len(batch.weights), sgd.step_sizes(batch.clients).item()
        moved, releases = np.zeros(parameters), []
        with np.errstate(all="ignore"):  # A run may diverge, and its metrics then say so.
            for step in range(sgd.steps):
                weights = (batch.weights - moved).astype(batch.weights.dtype)
                # Each step draws under a nonce of its own, so that its noise and its sample are fresh.
                with setup.streams.under(partial(setup.schedule.nonce, local_step=step, local_steps=sgd.steps)):
                    releases.append(stages.noisy_sum(batch._replace(weights=weights, local_step=step)))
                regularisation = sgd.pull(weights, moved, self.penalty)
                moved = moved + step_size * releases[-1].noisy[0, :parameters] + regularisation
            noisy, noise = sum(each.noisy for each in releases), sum(each.noisy - each.exact for each in releases)
            scales = np.where(
                np.arange(setup.plan.length) < parameters, self.weight, 1 / (sgd.steps * self.sample_rate)
            )
            noisy = noisy * scales
            noisy[0, :parameters] = moved * (self.weight / step_size)
        clipped = replace(
            releases[0].clipped, non_finite=np.sum([each.clipped.non_finite for each in releases], axis=0)
        )
        return Prepared(batch, clipped, noisy - noise * scales, noisy, releases=tuple(releases))
