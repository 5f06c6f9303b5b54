"""An actor simulator of federated learning with differential privacy and secure aggregation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddpsa_actors.errors import DdpsaError, InputError, Interrupted, RunError

if TYPE_CHECKING:
    from ddpsa_actors.api import resume, resume_async, run, run_async
    from ddpsa_actors.learning.budget import budget
    from ddpsa_actors.runtime.observer import Observer
    from ddpsa_actors.scenario.loading import load_scenario
    from ddpsa_actors.scenario.schema import Scenario
    from ddpsa_actors.simulation.result import Result

__all__ = [
    "DdpsaError",
    "InputError",
    "Interrupted",
    "Observer",
    "Result",
    "RunError",
    "Scenario",
    "budget",
    "load_scenario",
    "resume",
    "resume_async",
    "run",
    "run_async",
]

# Imported on first use, so that `ddpsa --help` and a scenario error do not wait for torch.
_HOMES = {
    "Observer": "runtime.observer",
    "Result": "simulation.result",
    "Scenario": "scenario.schema",
    "budget": "learning.budget",
    "load_scenario": "scenario.loading",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
