"""Accuracy on the task of `sixteen-bits` when every tenth client poisons its update, with and without norm proofs."""

from ddpsa_actors import load_scenario
from ddpsa_actors.learning.supplied import NOTHING
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.simulation.preparation import prepare_learning
from ddpsa_actors.simulation.simulation import Simulation

_TASK = {"privacy.mechanism": "gaussian", "privacy.noise": "central", "sharing.bits": 64, "federation.min_clients": 70}
_PROOFS = {"defences.max_norm": 1.0}
_CHEATS = [f"client-{index}" for index in range(0, 6000, 10)]
_RUNS = {
    "honest": {},
    "scale": {"adversaries": [{"actors": _CHEATS, "does": "scale"}]},
    "scale, with proofs": _PROOFS | {"adversaries": [{"actors": _CHEATS, "does": "scale"}]},
    "fills-bound, with proofs": _PROOFS | {"adversaries": [{"actors": _CHEATS, "does": "fills-bound"}]},
}


def accuracies() -> None:
    """It runs each simulation by itself, since `run` would repeat an attacked one without its adversaries."""
    print("\nTest accuracy with every tenth client poisoning")
    for name, keys in _RUNS.items():
        scenario = load_scenario("sixteen-bits", _TASK | keys)
        simulation = Simulation(scenario, prepare_learning(scenario, NOTHING))
        run_blocking(simulation.run)
        metrics = simulation.learning.evaluator.round_metrics(simulation.parameter_server.weights, "test") or {}
        print(f"  {name:<28}{metrics['accuracy']:7.1%}, {simulation.tally.completed} rounds completed", flush=True)
