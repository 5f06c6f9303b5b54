"""Pairs of neighbouring inputs for the audit, put through the client's own clipping and compression.

From there on, a compressed update stands in for the model, since that is the vector which gets the noise.
"""

from collections.abc import Sequence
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
from ddpsa_actors.learning.tasks.task import Regression
from ddpsa_actors.privacy.guarantee import Guarantee, Insiders
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.scenario.modes import FEDAVG
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Compression
from ddpsa_actors.simulation.assembly.learning import learner_settings
from ddpsa_actors.simulation.assembly.mechanisms import procedure_for
from ddpsa_actors.simulation.assembly.privacy import plan_for
from ddpsa_actors.simulation.assembly.setup import training_setup
from ddpsa_actors.simulation.simulation import Simulation

_MEDIAN_GAP = 1e-3
_ROWS_OF_A_PERSON = 10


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
        votes = np.concatenate([self.plan.clipper.votes(each.norms, each.bounds, each.units) for each in own])
        return np.hstack([sums, votes])


class _Canary(nn.Module):
    """This model has one weight per group. With its output as the loss, a record's gradient is the record."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = nn.ModuleList(nn.Linear(1, 1, bias=False, dtype=torch.float64) for _ in range(groups))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x[:, number, None]) for number, layer in enumerate(self.groups)], dim=1).sum(dim=1)


def share_seen(guarantee: Guarantee, insiders: Insiders) -> float:
    """Returns the part of a unit's whole bound that one client's update must carry to show as much as all its sites'.

    A sum holds all of it. Single updates each have their own noise, which under the L2 norm adds up in squares.
    """
    sites, is_in_l2 = guarantee.unit.sites, guarantee.mechanism is not None and guarantee.mechanism.order == 2
    return sites ** (-0.5 if is_in_l2 else -1.0) if guarantee.exposure_to(insiders).opens_updates else 1.0


def worst_case(simulation: Simulation, clients: int, share: float) -> Neighbours:
    """Returns a unit that fills every group's bound, or under median clipping, one on which the bound hinges."""
    scenario, plan, real = simulation.scenario, simulation.setup.plan, simulation.learning.problem
    if (bounds := plan.first_bounds()) is not None:
        sizes = [10 * bounds[0] / min(1, scenario.training.local_learning_rate)]
    else:
        sizes = _around_the_quantile(plan.clipper.quantile)
    groups = len(plan.clipper.groups)
    sites = min(plan.guarantee.unit.sites, simulation.setup.clients)
    sizes *= _ROWS_OF_A_PERSON if real.dataset.persons else 1
    held = np.array([len(sizes)] * sites + [1] * (clients - sites))
    x = np.repeat(np.array(sizes * sites + [0.0] * (clients - sites))[:, None], groups, axis=1)
    persons = real.dataset.persons and {"train": np.arange(len(held)).clip(min=sites - 1).repeat(held)}
    dataset = replace(real.dataset, train=Records(x, np.zeros(len(x))), sizes=held, persons=persons)
    task, on_cpu = Regression(lambda outputs, _: outputs), replace(real.torch_settings, device=torch.device("cpu"))
    problem = Problem(dataset, _Canary(groups), task, on_cpu, None)
    found = _neighbours(simulation, with_plain_sums(scenario), problem, len(held))
    return found if sites == 1 else _gathered(found, sites, clients, share)


def _around_the_quantile(quantile: float) -> list[float]:
    """Returns large and small sizes, in such numbers that the quantile falls on the smallest of the large."""
    last = min(range(100, 201), key=lambda last: round(abs(quantile * last - round(quantile * last)), 9))
    small = round(quantile * last)
    return [1.0] * (last + 1 - small) + [_MEDIAN_GAP] * small


def _gathered(found: Neighbours, sites: int, clients: int, share: float) -> Neighbours:
    """The first clients have each clipped the person's rows there. The trials toss one coin, so the first takes all."""
    present, absent = found.worlds
    own, (nothing, *others) = Clipped.stacked(present[:sites]), [absent[0]] * sites + absent[sites:]
    whole = replace(present[0], sums=share * own.sums.sum(axis=0, keepdims=True))
    if share == 1:
        whole = replace(whole, norms=own.norms, units=own.units.sum(keepdims=True))
    worlds = [whole, *others][:clients], [nothing, *others][:clients]
    return replace(found, record_counts=found.record_counts[:clients], worlds=worlds)


def own_data(simulation: Simulation, clients: int) -> Neighbours:
    """Returns the first client's records and the starting model, with and without the unit of largest gradient."""
    problem = simulation.learning.problem
    return _neighbours(simulation, simulation.scenario, replace(problem, model=copy_of(problem.model).eval()), clients)


def with_plain_sums(scenario: Scenario) -> Scenario:
    """Returns it without the stages that treat an update as a whole, which would mix the copies of a model."""
    defences = scenario.defences.model_copy(update=dict.fromkeys(("max_norm", "aggregate", "byzantine")))
    training = scenario.training.model_copy(update={"algorithm": FEDAVG})
    model = scenario.model.model_copy(update={"personal": None})
    return scenario.model_copy(
        update={"compression": Compression(), "defences": defences, "training": training, "model": model}
    )


def _neighbours(simulation: Simulation, scenario: Scenario, problem: Problem, clients: int) -> Neighbours:
    supplied, streams, counts = simulation.learning.supplied, simulation.streams, simulation.setup.record_counts
    guarantee, layout = simulation.learning.guarantee_for(scenario), Layout(problem.model)
    plan = plan_for(scenario, guarantee, counts, layout.groups(scenario.clip_per), supplied)
    setup = training_setup(plan, scenario, counts, layout.weights(), streams, supplied=supplied)
    kind, procedure = simulation.cast.client.steps, procedure_for(scenario, supplied, layout.size)
    unsampled = load_scenario(simulation.scenario, {"training.sample_rate": 1.0})

    def learner_on(data: Problem) -> Learner:
        return Learner(data, learner_settings(unsampled, data.dataset.sizes, streams, procedure))

    def clip(learner: Learner, clients: Sequence[int]) -> list[Clipped]:
        own = setup._replace(record_counts=learner.problem.dataset.units)  # A user's steps may find their rows by them.
        executor, found = Executor(kind, own, Contexts(own, streams), learner), dict[int, Clipped]()
        for some in [(0,), *learner.computed_together(clients[1:])]:  # The first is alone in both worlds.
            with executor.acting_for(some) as stages:
                clipped = stages.clip(batch := Batch(some, 1, setup.first_weights, plan.first_bounds()))
                if plan.compresses_clipped_sums:
                    clipped = replace(clipped, sums=stages.steps.learner.compressed(clipped, batch))
                found |= {client: clipped.only(row) for row, client in enumerate(some)}
        return [found[client] for client in clients]

    learner = learner_on(problem)
    if learner.engine.strategy.draws_by_place and (extra := problem.dataset.units[0] - 1) > 0:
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
    if plan.compression or plan.norm_bound or procedure:
        as_sent = plan_for(with_plain_sums(scenario), guarantee, counts, plan.layout.groups, supplied)
    return Neighbours(as_sent, problem.dataset.units[:clients], learner, ([present, *others], [absent, *others]))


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


def _removed(problem: Problem, units: Ints) -> Problem:
    """Returns the problem without these records or people of the first client."""
    dataset = problem.dataset
    rows = np.asarray(dataset.person_runs.rows_of(units) if dataset.person_runs else units)
    persons = dataset.persons and dataset.persons | {"train": np.delete(dataset.persons["train"], rows)}
    sizes = dataset.sizes - len(rows) * (np.arange(len(dataset.sizes)) == 0)
    train = Records(*(np.delete(array, rows, axis=0) for array in dataset.train))
    return replace(problem, dataset=replace(dataset, train=train, sizes=sizes, persons=persons))
