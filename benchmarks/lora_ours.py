"""LoRA's clipped sum by this project, through the assembly that a run uses."""

from collections.abc import Callable

import numpy as np

from benchmarks.contender import Work, repeating
from benchmarks.lora_workloads import lora_task
from ddpsa_actors.learning.clipped_sums import Batch
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.simulation.assembly.learning import prepare_learning
from ddpsa_actors.simulation.simulation import Simulation


def _assembly(name: str) -> Callable[[], Simulation]:
    model, x, y = lora_task(name)
    settings = {
        "data": {"task": "classification", "split": [1, 0, 0], "partition": "column"},
        "clipping": {"method": "static"},
        "privacy": {"mechanism": "gaussian", "noise_multiplier": 1.0, "delta": 1e-5},
        "observe": {"clients": []},
    }
    scenario, supplied = load_scenario(settings), Supplied(model, data=(x, y, np.zeros(len(y))))
    return lambda: Simulation(scenario, prepare_learning(scenario, supplied))


def clipped_sum(name: str) -> Work:
    simulation = _assembly(name)()
    batch = Batch([0], 1, simulation.setup.first_weights, np.ones(1))
    return repeating(lambda: simulation.learning.learner.clipped(batch, simulation.setup.plan.clipper).sums[0])


def start_up(name: str) -> Work:
    """From a loaded model to the start of round 1."""
    assemble = _assembly(name)
    return repeating(lambda: assemble() and None)
