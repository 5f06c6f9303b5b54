"""A round with a million parameters, beside the work that it cannot avoid: the gradients, the noise and the masks."""

import time
from itertools import count
from typing import Any

import numpy as np

import ddpsa_actors
from benchmarks import report
from benchmarks.contender import Job, Work, race
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.simulation.preparation import prepare_learning
from ddpsa_actors.simulation.simulation import Simulation

_KEYS = {
    "model.kind": "mlp",
    "model.hidden": [1000, 1000],
    "federation.clients": 20,
    "data.samples": 1000,
    "data.split": [1, 0, 0],
    "training.rounds": 4,
    "expect": {},
}


def against_its_parts(turns: int) -> None:
    jobs = {"ours": Job("large_round.whole", (_KEYS,))}
    jobs |= {f"{is_used}": Job("large_round.bare", (_KEYS, is_used)) for is_used in (True, False)}
    ours, used, drawn = race(jobs, turns).values()
    print(f"\nA round of 20 clients and a million parameters: {ours.seconds:.2f} s")
    report.figure("over gradients, and noise and masks as applied", ours.time_over(used), "x", 1.4)
    report.figure("over gradients, and noise and masks only drawn", ours.time_over(drawn), "x", 1.4)


def whole(keys: dict[str, Any]) -> Work:
    """The first round of a run takes its memory from the system, so the later ones are timed."""

    def timed() -> float:
        ends: list[float] = []

        class Clock(ddpsa_actors.Observer):
            def round_ended(self, record: dict[str, Any]) -> None:
                ends.append(time.perf_counter())

        ddpsa_actors.run("paper-adaptive", overrides=keys, observers=[Clock()])
        return (ends[-1] - ends[0]) / (len(ends) - 1)

    return Work(timed)


def bare(keys: dict[str, Any], is_used: bool) -> Work:
    """Each client takes its clipped sum, and draws its noise and its masks. Nothing is encoded, kept or sent.

    If `is_used`, the noise is added in place, each mask is subtracted in place, and each share is added to a total.
    """
    scenario = ddpsa_actors.load_scenario("paper-adaptive", keys)
    simulation, rounds = Simulation(scenario, learning := prepare_learning(scenario, Supplied())), count(1)
    setup, streams = simulation.setup, simulation.streams
    totals = np.zeros((len(setup.servers), setup.plan.length), np.uint64)

    def timed() -> float:
        began, round = time.perf_counter(), next(rounds)
        for client in range(setup.clients):
            with learning.learner.torch_scope():
                clipped = learning.learner.clipped(
                    Batch([client], round, setup.first_weights, None), setup.plan.clipper
                )
            noise = setup.plan.client_noise(clipped.bounds, streams, [client], round)[0]
            masks = streams.words("mask", [client], round, setup.scheme.random_words).reshape(-1, len(noise))
            if is_used:
                noise += clipped.sums[0]
                last = noise.view(np.uint64)
                for mask in masks:
                    last -= mask
                for total, share in zip(totals, (*masks, last), strict=True):
                    total += share
        return time.perf_counter() - began

    timed()
    return Work(timed)
