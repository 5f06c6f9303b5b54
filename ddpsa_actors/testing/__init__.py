"""Property-test the protocol: strategies, invariants, and the classes to subclass for your own actors."""

from typing import TYPE_CHECKING

from ddpsa_actors.errors import InvariantViolation
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.invariants.judging import INVARIANTS, assert_invariants
from ddpsa_actors.lazy import lazy_names
from ddpsa_actors.protocol import messages
from ddpsa_actors.protocol.client import Client
from ddpsa_actors.protocol.client_steps import ClientSteps
from ddpsa_actors.protocol.parameter_server import ParameterServer
from ddpsa_actors.protocol.readings import Outcome, ServerNoise, Update
from ddpsa_actors.protocol.server import Server
from ddpsa_actors.simulation.cast import Cast

if TYPE_CHECKING:
    from ddpsa_actors.testing.search import CheckReport, check
    from ddpsa_actors.testing.strategies import fault_schedules, federations, networks, scenarios, troubled

__all__ = [
    "INVARIANTS",
    "Cast",
    "CheckReport",
    "Client",
    "ClientSteps",
    "Invariant",
    "InvariantViolation",
    "Outcome",
    "ParameterServer",
    "Server",
    "ServerNoise",
    "Update",
    "assert_invariants",
    "check",
    "fault_schedules",
    "federations",
    "messages",
    "networks",
    "scenarios",
    "troubled",
]


# A run with the user's own actors imports this package, and must not wait for Hypothesis.
__getattr__ = lazy_names(
    __name__,
    {
        "testing.search": ["CheckReport", "check"],
        "testing.strategies": ["fault_schedules", "federations", "networks", "scenarios", "troubled"],
    },
)
