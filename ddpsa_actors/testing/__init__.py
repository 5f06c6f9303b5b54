"""Property-test the protocol: the invariants, the strategies, and the search for a violation."""

from typing import TYPE_CHECKING

from ddpsa_actors.errors import InvariantViolation
from ddpsa_actors.federation.events import Outcome, ServerNoise, Update
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.lazy import lazy_names
from ddpsa_actors.protocols.multi_server.protocol import MultiServer
from ddpsa_actors.simulation.judging import assert_invariants, invariants_with

if TYPE_CHECKING:
    from ddpsa_actors.testing.search import CheckReport, check
    from ddpsa_actors.testing.strategies import (
        buffered_federations,
        fault_schedules,
        federations,
        networks,
        scenarios,
        troubled,
    )

INVARIANTS = invariants_with(MultiServer.invariants)
"""The class of each built-in invariant, by its name."""

__all__ = [
    "INVARIANTS",
    "CheckReport",
    "Invariant",
    "InvariantViolation",
    "Outcome",
    "ServerNoise",
    "Update",
    "assert_invariants",
    "buffered_federations",
    "check",
    "fault_schedules",
    "federations",
    "networks",
    "scenarios",
    "troubled",
]


# A run with the user's own invariants imports this package, and must not wait for Hypothesis.
__getattr__ = lazy_names(
    __name__,
    {
        "testing.search": ["CheckReport", "check"],
        "testing.strategies": [
            "buffered_federations",
            "fault_schedules",
            "federations",
            "networks",
            "scenarios",
            "troubled",
        ],
    },
)
