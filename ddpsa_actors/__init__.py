"""An actor simulator of federated learning with differential privacy and secure aggregation.

To follow a round, read `federation/private_sum.py`, `federation/training.py` and `protocols/multi_server/protocol.py`.
`simulation/assembly` builds their parts from a scenario. `actors` and `mechanisms` only gather the classes that users
derive from.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddpsa_actors.errors import DdpsaError, InputError, Interrupted, RunError
from ddpsa_actors.lazy import lazy_names

if TYPE_CHECKING:
    from ddpsa_actors.api import resume, resume_async, run, run_async
    from ddpsa_actors.learning.batch_norm import replace_batch_norm
    from ddpsa_actors.runtime.observer import Observer
    from ddpsa_actors.scenario.loading import load_scenario
    from ddpsa_actors.scenario.schema import Scenario
    from ddpsa_actors.simulation.budget import budget
    from ddpsa_actors.storage.result import Result
    from ddpsa_actors.storage.saved_model import load_predictor

__all__ = [
    "DdpsaError",
    "InputError",
    "Interrupted",
    "Observer",
    "Result",
    "RunError",
    "Scenario",
    "budget",
    "load_predictor",
    "load_scenario",
    "replace_batch_norm",
    "resume",
    "resume_async",
    "run",
    "run_async",
]
_name = lazy_names(
    __name__,
    {
        "api": ["resume", "resume_async", "run", "run_async"],
        "learning.batch_norm": ["replace_batch_norm"],
        "simulation.budget": ["budget"],
        "runtime.observer": ["Observer"],
        "scenario.loading": ["load_scenario"],
        "scenario.schema": ["Scenario"],
        "storage.result": ["Result"],
        "storage.saved_model": ["load_predictor"],
    },
)


def __getattr__(name: str) -> Any:
    """The other public packages are reached from here too, as in `ddpsa_actors.studies.sweep`."""
    is_package = name in ("actors", "algorithms", "mechanisms", "protocols", "studies", "testing", "threats")
    return import_module(f"{__name__}.{name}") if is_package else _name(name)
