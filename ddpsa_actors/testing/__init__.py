"""Property-test the protocol: strategies, invariants, and the classes to subclass for your own actors."""

from typing import TYPE_CHECKING

from ddpsa_actors.actors import Cast, Client, ClientSteps, ParameterServer, Server, messages
from ddpsa_actors.actors.cast import INVARIANTS_OF_PROTOCOLS
from ddpsa_actors.errors import InvariantViolation
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.lazy import lazy_names
from ddpsa_actors.rounds.events import Outcome, ServerNoise, Update
from ddpsa_actors.simulation.judging import assert_invariants, invariants_with

if TYPE_CHECKING:
    from ddpsa_actors.testing.search import CheckReport, check
    from ddpsa_actors.testing.strategies import fault_schedules, federations, networks, scenarios, troubled

INVARIANTS = invariants_with(INVARIANTS_OF_PROTOCOLS)
"""The class of each built-in invariant, by its name."""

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
