"""LoRA's clipped sum by this project, through the assembly that a run uses."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.contender import Work, repeating
from benchmarks.lora_workloads import ROUND_CLIENTS, compared, lora_task
from ddpsa_actors import Observer, run
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.simulation.preparation import prepare_learning
from ddpsa_actors.simulation.simulation import Simulation

_SETTINGS = {
    "data": {"task": "classification", "split": [1, 0, 0], "partition": "column"},
    "clipping": {"method": "static"},
    "privacy": {"mechanism": "gaussian", "noise_multiplier": 1.0, "delta": 1e-5},
    "observe": {"clients": []},
}


def _assembly(name: str, has_dropout: bool) -> Callable[[], Simulation]:
    model, x, y = lora_task(name, has_dropout)
    scenario, supplied = load_scenario(_SETTINGS), Supplied(model, data=(x, y, np.zeros(len(y))))
    return lambda: Simulation(scenario, prepare_learning(scenario, supplied))


def clipped_sum(name: str, has_dropout: bool) -> Work:
    simulation = _assembly(name, has_dropout)()
    batch, clipper = Batch([0], 1, simulation.setup.first_weights, np.ones(1)), simulation.setup.plan.clipper
    return compared(repeating(lambda: simulation.learning.learner.clipped(batch, clipper).sums[0]), has_dropout)


def start_up(name: str, has_dropout: bool) -> Work:
    """From a loaded model to the start of round 1."""
    assemble = _assembly(name, has_dropout)
    return repeating(lambda: assemble() and None)


class _RoundClock(Observer):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def round_ended(self, record: object) -> None:
        self.ends.append(time.perf_counter())


def whole_round(name: str, has_dropout: bool) -> Work:
    """Gradients, noise, shares for three servers, and the optimiser's step."""
    model, x, y = lora_task(name, has_dropout)
    data = x, y, np.arange(len(y)) % ROUND_CLIENTS

    def timed() -> float:
        run(_SETTINGS, overrides={"training.rounds": 6}, model=model, data=data, observers=[clock := _RoundClock()])
        return float(np.median(np.diff(clock.ends)))

    return Work(timed)
