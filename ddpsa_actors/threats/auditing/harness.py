"""A small federation of the real parties, on which an audit's trials are played.

Clipping gives the same in every trial, so its result is replayed. Copies of the model lie side by side, each with or
without the unit, and so one round holds a trial for each copy.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import RunError
from ddpsa_actors.federation.private_sum import ClientSteps, Stages
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.privacy.clipping import Clipper, Group
from ddpsa_actors.privacy.guarantee import Insiders
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, NoiseRequest
from ddpsa_actors.privacy.quantisation import UpdateLayout
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.modes import is_custom
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.mechanisms import rule_at_each_site
from ddpsa_actors.simulation.assembly.privacy import plan_for
from ddpsa_actors.simulation.assembly.setup import training_setup
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.tracing import CutShort
from ddpsa_actors.threats.auditing.eavesdropper import Eavesdropper, Estimates, members_of
from ddpsa_actors.threats.auditing.neighbours import Neighbours, with_plain_sums
from ddpsa_actors.threats.flaws import custom_roles_in

# A private quantile still moves, and so shows its votes, but by too little to change what is clipped.
_SLOW_RATE = 1e-6

Presence = Callable[[int], Floats]
"""For a round, counted over all runs, how many times each copy holds the unit: 0, 1, or -1 for its opposite."""


@dataclass(frozen=True)
class _TiledGroup(Group):
    """It holds one group of each copy of the model, side by side, and each is rotated and rounded by itself."""

    copies: int

    @classmethod
    def of(cls, group: Group, copies: int) -> "_TiledGroup":
        return cls(group.name, slice(copies * group.span.start, copies * group.span.stop), copies)

    @property
    def width(self) -> int:
        return self.size // self.copies


class AuditHarness:
    def __init__(self, simulation: Simulation, neighbours: Neighbours, insiders: Insiders, copies: int) -> None:
        self.neighbours, self.copies = neighbours, copies
        guarantee, supplied = simulation.setup.plan.guarantee, simulation.learning.supplied
        scenario = undisturbed(simulation.scenario, len(neighbours.record_counts), guarantee.min_clients)
        groups = [_TiledGroup.of(group, copies) for group in neighbours.plan.clipper.groups]
        # The noise stays that of the real scenario, which may have been calibrated to its sampling.
        guarantee = replace(guarantee, rule=rule_at_each_site(scenario, supplied))
        plan = plan_for(scenario, guarantee, neighbours.record_counts, groups, supplied)
        self.setup = training_setup(
            plan, scenario, neighbours.record_counts, np.zeros(plan.parameters), simulation.streams, supplied=supplied
        )
        self.places: Ints = np.hstack([np.arange(plan.parameters)[group.span].reshape(copies, -1) for group in groups])
        """[copies, the model's parameters]: where each lies in an update."""
        self._custom_roles = custom_roles_in(simulation)
        self.has_custom_parts = bool(simulation.unverified)
        self.unread: set[str] = set()
        """The kinds of message that reached the observer, and that it could not read."""
        self.reads_records = False
        """Whether a user's class read records outside `clip`, where the unit is always there."""
        if guarantee.mechanism and is_custom(scenario.privacy.mechanism):
            plan.noise.mechanism = _at_run_length(guarantee.mechanism, simulation.setup.plan.layout, plan.layout)
        self._tosses = count()
        self._members = members_of(insiders, self.setup)
        self._cast = simulation.cast
        self._runs = (simulation.streams.child(f"audit/{copies}/{plan.length}/{number}") for number in count())

    def coins(self) -> np.random.Generator:
        """Returns the generator that decides which copies hold the unit."""
        return self.setup.streams.generator("audit-coins", round=next(self._tosses) if self.has_custom_parts else 0)

    def spread(self, update: Floats) -> Floats:
        """Returns an update of the model, as one of all its copies."""
        spread = np.empty(self.setup.plan.length)
        parameters = self.places.shape[1]
        spread[self.places], spread[self.places.size :] = update[:parameters], update[parameters:]
        return spread

    def play(
        self, rounds: int, presence: Presence, shift: Floats, on_round: Callable[[Estimates], None], run_length: int
    ) -> None:
        """Plays as many runs as make up `rounds`, each with a new seed. The unit adds `shift` to a copy."""
        others = np.array([self.spread(update) for update in self.neighbours.exact(1)])
        others[0] = 0
        listener = Eavesdropper(self.setup, self._members, others, on_round, self._custom_roles, self._cast)
        run_blocking(partial(self._play, rounds, run_length, _Replay(self, presence, shift), listener))
        self.unread |= listener.unread
        if not listener.completed:
            raise RunError("No round of the audit completed, so it can say nothing. Try `ddpsa check` on these actors.")

    async def _play(self, rounds: int, run_length: int, replay: "_Replay", listener: Eavesdropper) -> None:
        # The loop is this call's own, so one scope can span it, where one for each instant would double its time.
        with self.neighbours.learner.torch_scope(next(self._runs).seed):
            while rounds:
                streams = next(self._runs)
                scenario = self.setup.scenario.model_copy(update={"seed": streams.seed})
                setup = self.setup._replace(scenario=scenario, streams=streams)
                federation = CutShort(setup, replay, self._cast, [listener], changes=[_replaying])
                federation.last_round = min(rounds, run_length)
                replay.was_read = False
                await federation.run()
                self.reads_records |= replay.was_read
                listener.ended(federation)
                rounds -= federation.round
                replay.rounds_before += federation.round


def undisturbed(real: Scenario, clients: int, min_clients: int) -> Scenario:
    """Returns the scenario with a few clients in every round, no faults, and an optimizer that hides nothing."""
    changes: dict[str, dict[str, Any]] = {
        "federation": {
            "clients": clients,
            "min_clients": min_clients,
            "client_rate": 1.0,
            "clients_per_round": None,
            "cohorts": "random",
        },
        "training": {
            "optimizer": "sgd",
            "optimizer_options": None,
            "learning_rate": 1.0,
            "momentum": 0.0,
            "weight_decay": None,
            "schedule": "constant",
            "warmup_rounds": 0,
            "proximal": 0.0,
        },
        "clipping": {"rate": _SLOW_RATE},
    }
    if real.federation.buffer:
        changes["federation"] |= {"buffer": clients, "concurrency": clients, "min_clients": clients}
        changes["federation"] |= {"max_participations": real.training.rounds}
    if (steps := real.releases_per_round) > 1:  # An update is then the mean of its steps.
        changes["training"] |= {"sample_rate": 1.0, "local_learning_rate": 1 / steps}
    real = with_plain_sums(real)
    changed = {table: getattr(real, table).model_copy(update=keys) for table, keys in changes.items()}
    network = tables.Network(latency_ms=min(real.network.latency_ms, real.federation.deadline_ms / 4))
    return real.model_copy(update=changed | {"network": network, "faults": [], "devices": []})


def _replaying(stages: Stages) -> Stages:
    """A user's `clip` has had its say in the result that is replayed."""
    return stages._replace(clip=partial(ClientSteps.clip, stages.steps))


class _Replay(Learner):
    """The first client's sum has the unit where `presence` says. Its bounds and votes follow any copy that has it."""

    def __init__(self, harness: AuditHarness, presence: Presence, shift: Floats) -> None:
        vars(self).update(vars(harness.neighbours.learner))
        self._latest_cohort = (), []
        self._worlds = [Clipped.stacked(world) for world in harness.neighbours.worlds]
        self.rounds_before, self.was_read = 0, False
        self._presence, self._shift, self._places = presence, shift, harness.places
        self._releases = harness.setup.scenario.releases_per_round
        self._first_bounds = harness.setup.plan.first_bounds()
        self._widths = [group.size for group in harness.setup.plan.clipper.groups]
        self._without = np.empty((harness.setup.clients, harness.places.size))
        self._without[:, harness.places] = self._worlds[1].sums[:, None]

    def __getattribute__(self, name: str) -> Any:
        if name in ("x", "y"):
            self.was_read = True
        return super().__getattribute__(name)

    def torch_scope(self, seed: int = 0) -> AbstractContextManager[None]:
        return nullcontext()

    def computed_together(self, cohort: Sequence[int]) -> list[tuple[int, ...]]:
        return [tuple(cohort)] if self._releases == 1 else [(client,) for client in cohort]

    def clipped(self, batch: Batch, clipper: Clipper) -> Clipped:
        presence = self._presence(self.rounds_before + batch.round)
        sums = self._without.copy()
        sums[0, self._places] += presence[:, None] * self._shift
        world = self._worlds[0 if presence.any() else 1]
        norms, bounds = world.norms, world.bounds
        if batch.bounds is not None and self._first_bounds is not None:
            drift = batch.bounds / self._first_bounds  # The records grow with a bound that moves.
            sums, norms, bounds = sums * drift.repeat(self._widths), norms * drift[:, None], bounds * drift
        clipped = Clipped(sums, bounds, norms, world.units, world.loss_sums, world.loss_counts, world.non_finite)
        if list(batch.clients) == list(range(len(sums))):
            return clipped
        return Clipped.stacked([clipped.only(client) for client in batch.clients])


def _at_run_length(mechanism: Mechanism, run: UpdateLayout, audit: UpdateLayout) -> Mechanism:
    """Returns a user's mechanism for the audit's layout. It draws at the run's length, since its law may depend on it.

    Each group is filled from that group of as many real draws as it takes. A group that needs only part of a draw
    takes other places of it in each round, so that none goes untested.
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
