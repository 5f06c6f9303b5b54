"""Pairs of neighbouring inputs for the audit, put through the client's own clipping and compression.

From there on, a compressed update stands in for the model, since that is the vector which gets the noise.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.federation.executor import Executor
from ddpsa_actors.federation.setup import Contexts
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.data.dataset import Records
from ddpsa_actors.learning.data.records import parts_of
from ddpsa_actors.learning.layout import Layout, copy_of
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.tasks.regression import Regression
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Compression
from ddpsa_actors.simulation.assembly.learning import learner_settings
from ddpsa_actors.simulation.assembly.privacy import plan_for
from ddpsa_actors.simulation.assembly.setup import training_setup
from ddpsa_actors.simulation.simulation import Simulation

_MEDIAN_GAP = 1e-3


@dataclass(frozen=True)
class Neighbours:
    plan: Plan
    record_counts: Ints
    learner: Learner
    worlds: tuple[list[Clipped], list[Clipped]]
    """The clipped sums with and without one unit of the first client, with one entry per client of a trial."""

    def exact(self, world: int) -> Floats:
        """Returns the updates before noise, as [clients, length]."""
        own = self.worlds[world]
        sums = np.concatenate([each.sums for each in own], dtype=np.float64)
        if not self.plan.has_votes:
            return sums
        return np.hstack(
            [sums, np.concatenate([self.plan.clipper.votes(each.norms, each.bounds, each.units) for each in own])]
        )


class _Canary(nn.Module):
    """This model has one weight per group. With its output as the loss, a record's gradient is the record."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = nn.ModuleList(nn.Linear(1, 1, bias=False, dtype=torch.float64) for _ in range(groups))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x[:, number, None]) for number, layer in enumerate(self.groups)], dim=1).sum(dim=1)


def worst_case(simulation: Simulation, clients: int) -> Neighbours:
    """Returns a unit that fills every group's bound, or under median clipping, one on which the bound hinges."""
    scenario, plan, real = simulation.scenario, simulation.setup.plan, simulation.learning.problem
    if (bounds := plan.first_bounds()) is not None:
        sizes = [10 * bounds[0] / min(1, scenario.training.local_learning_rate)]
    else:
        # With this many records the quantile falls on one of them, the smallest of the large.
        last = min(
            range(100, 201),
            key=lambda last: round(abs(plan.clipper.quantile * last - round(plan.clipper.quantile * last)), 9),
        )
        small = round(plan.clipper.quantile * last)
        sizes = [1.0] * (last + 1 - small) + [_MEDIAN_GAP] * small
    groups = len(plan.clipper.groups)
    x = np.repeat(np.array([*sizes, *[0.0] * (clients - 1)])[:, None], groups, axis=1)
    dataset = replace(
        real.dataset, train=Records(x, np.zeros(len(x))), sizes=np.array([len(sizes)] + [1] * (clients - 1))
    )
    task, on_cpu = Regression(lambda outputs, _: outputs), replace(real.torch_settings, device=torch.device("cpu"))
    problem = Problem(dataset, _Canary(groups), task, on_cpu, None)
    return _neighbours(simulation, with_plain_sums(scenario), problem, clients)


def own_data(simulation: Simulation, clients: int) -> Neighbours:
    """Returns the first client's records and the starting model, with and without the record of largest gradient."""
    problem = simulation.learning.problem
    return _neighbours(simulation, simulation.scenario, replace(problem, model=copy_of(problem.model).eval()), clients)


def with_plain_sums(scenario: Scenario) -> Scenario:
    """Returns it without the stages that treat an update as a whole, which would mix the copies of a model."""
    defences = scenario.defences.model_copy(update=dict.fromkeys(("max_norm", "aggregate", "byzantine")))
    return scenario.model_copy(update={"compression": Compression(), "defences": defences})


def _neighbours(simulation: Simulation, scenario: Scenario, problem: Problem, clients: int) -> Neighbours:
    supplied, streams, counts = simulation.learning.supplied, simulation.streams, simulation.setup.record_counts
    guarantee, layout = simulation.learning.guarantee_for(scenario), Layout(problem.model)
    plan = plan_for(scenario, guarantee, counts, layout.groups(scenario.clip_per), supplied)
    setup = training_setup(plan, scenario, counts, layout.weights(), streams)
    kind = simulation.cast.client.steps
    unsampled = load_scenario(simulation.scenario, {"training.sample_rate": 1.0})

    def learner_on(data: Problem) -> Learner:
        return Learner(data, learner_settings(unsampled, data.dataset.sizes, streams))

    def clip(learner: Learner, clients: Iterable[int]) -> Iterator[Clipped]:
        executor = Executor(kind, setup, Contexts(setup, streams), learner)
        for client in clients:
            with executor.acting_for([client]) as stages:
                clipped = stages.clip(batch := Batch([client], 1, setup.first_weights, plan.first_bounds()))
                if plan.compresses_clipped_sums:
                    clipped = replace(clipped, sums=stages.steps.learner.compressed(clipped, batch))
                yield clipped

    learner = learner_on(problem)
    if learner.engine.strategy.draws_by_place and (extra := problem.dataset.sizes[0] - 1) > 0:
        # Removing one record would redraw the others' random numbers, and the inputs would be no neighbours.
        learner = learner_on(_removed(problem, np.arange(extra)))
    present, *others = clip(learner, range(clients))
    reads_records = plan.clipper.rule.reads_records
    if plan.guarantee.unit.is_whole_client or present.units[0] <= 1:
        sums, norms, units = 0 * present.sums, present.norms[:, :0], 0 * present.units
        bounds = 0 * present.bounds if reads_records else present.bounds
        absent = replace(present, sums=sums, norms=norms, units=units, bounds=bounds)
    else:
        row = int(present.norms.sum(axis=0).argmax())
        (absent,) = clip(learner_on(_without(problem, row, keeps_count=reads_records)), [0])
    as_sent = plan
    if plan.compression or plan.norm_bound:
        as_sent = plan_for(with_plain_sums(scenario), guarantee, counts, plan.layout.groups)
    return Neighbours(as_sent, problem.dataset.sizes[:clients], learner, ([present, *others], [absent, *others]))


def _without(problem: Problem, row: int, keeps_count: bool) -> Problem:
    """Removing a record zeroes its gradient and its vote. A median must still count it, as a zero."""
    dataset = problem.dataset
    x, y = dataset.train
    if keeps_count and any(each.dtype.kind == "f" for each in parts_of(x).values() or [x]):
        x = x.copy()
        for each in (each for each in parts_of(x).values() or [x] if each.dtype.kind == "f"):
            each[row] = np.nan  # A gradient that is not finite counts as zero.
        return replace(problem, dataset=replace(dataset, train=Records(x, y)))
    return _removed(problem, np.array([row]))


def _removed(problem: Problem, rows: Ints) -> Problem:
    """Returns the problem without these rows of the first client."""
    dataset = problem.dataset
    sizes = dataset.sizes - len(rows) * (np.arange(len(dataset.sizes)) == 0)
    train = Records(*(np.delete(array, rows, axis=0) for array in dataset.train))
    return replace(problem, dataset=replace(dataset, train=train, sizes=sizes))
