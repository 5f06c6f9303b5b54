"""What is settled before a query's first round, with its schedule, and how much of it each party can reach.

round     names a sum, in every message about it. Training has 1, 2 and so on, and the statistics -1, -2 and so on.
version   counts the steps that the model has taken, so an aborted round leaves it as it is
nonce     selects the draws of one noisy release. No two releases of a run have the same.

A party has all that is public and its own random streams. Anything else is in closures, which no attribute leads into.
"""

import copy
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import SecretError
from ddpsa_actors.federation.messages import MessageChecks
from ddpsa_actors.federation.protocol import Protocol
from ddpsa_actors.federation.query import Query
from ddpsa_actors.privacy.cohorts import Cohorts
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.runtime.streams import (
    NO_SEED,
    SIMULATOR,
    Party,
    PartyStreams,
    RandomSource,
    Streams,
    nonce_of,
    permit_over,
)
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.encoding import Encoding
from ddpsa_actors.sharing.schemes import Scheme


class Wave(NamedTuple):
    """A wave is the clients that were invited together."""

    name: object
    clients: Callable[[], Sequence[int]]
    others: Container[object] = ()
    """The names of the other waves that are still at work."""


@dataclass(frozen=True)
class Schedule:
    """A round begins when the one before it has ended. It invites one cohort, or fills a buffer as in buffering.py."""

    first: int
    last: int
    cohorts: Cohorts

    def has(self, round: int) -> bool:
        return self.first <= round <= self.last

    def position_of(self, round: int) -> int:
        """Returns the round's place among this schedule's, counted from 1."""
        return round - self.first + 1

    def cohort(self, streams: RandomSource, round: int) -> Sequence[int]:
        return self.cohorts.invited(streams, round)

    def nonce(self, round: int, local_step: int = 0, local_steps: int = 1) -> int:
        """Returns the nonce of a draw for that round. A number that is none of these rounds is its own nonce."""
        return nonce_of(round, local_step, local_steps) if self.first <= round <= self.last else nonce_of(round)


BUILT_IN_STREAMS = {
    **dict.fromkeys(("sample", "noise", "mask"), "client"),
    **dict.fromkeys(("cohort", "central-noise", "tag-key"), PARAMETER_SERVER),
    "server-noise": "server",
    **dict.fromkeys(("synthetic", "devices"), SIMULATOR),
}
"""The role that owns each purpose for which a run draws. The split, the partition and the first model are public."""
SIMULATOR_LABELS = frozenset({"torch", "link", "dropout"})
"""The simulator draws these without an index, so a party's indexed draws of those names are other numbers."""
NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})
_WRITABLE = "record_counts", "first_weights", "plan", "scheme", "encoding", "query", "protocol"


class Setup(NamedTuple):
    """A party's setup holds what is public, and its own streams. Only the simulation's has the seed and all streams.

    `record_counts` is [clients], `first_weights` is [parameters], and `deadline` is in microseconds. `scheme` is None
    if updates are not shared. Where all rows are covered, `record_counts` are even parts of a noisy total.
    """

    query: Query
    protocol: Protocol
    schedule: Schedule
    plan: Plan
    scenario: Scenario
    record_counts: Ints
    clients: int
    servers: tuple[str, ...]
    min_clients: int
    deadline: int
    first_weights: Floats
    scheme: Scheme | None
    encoding: Encoding
    streams: Any
    """A party's `PartyStreams`, or the simulation's `Streams`."""

    @property
    def expected_cohort(self) -> float:
        return self.schedule.cohorts.expected_size

    def give_options_to(self, party: Any) -> None:
        """Without `actors.options`, any `options` of the party's own class stand."""
        if options := self.scenario.actors.options:
            party.options = options

    def cohort(self, round: int) -> Sequence[int]:
        """Returns the clients invited to a round. Where they are sampled, only the parameter server can draw them."""
        return self.schedule.cohort(self.streams, round)

    def expected_units(self, included: Sequence[str]) -> float:
        """Returns the expected number of units in the sum over these clients, by which that sum is divided."""
        is_everyone = len(included) == self.clients == len(set(included))
        records = int((self.record_counts if is_everyone else self.record_counts[list(map(index_of, included))]).sum())
        return self.plan.guarantee.unit.expected_in_sum(records)

    def message_checks(self) -> MessageChecks:
        defences = self.protocol.defences
        of_defences, expects_key = [each.is_well_formed for each in defences], any(each.sends_key for each in defences)
        return MessageChecks(
            self.plan,
            self.scheme,
            len(self.first_weights),
            self.clients,
            of_defences,
            expects_key,
            self.query.length_sent_back,
        )


class PublicScenario(Scenario):
    """This is a scenario without its seed."""

    @classmethod
    def of(cls, scenario: Scenario) -> "PublicScenario":
        hidden = {"seed", "sweep"}  # A sweep may list seeds.
        tables = {name: table for name, table in scenario if name not in hidden}
        public = cls.model_construct(scenario.model_fields_set - hidden, **tables)
        del vars(public)["seed"]
        return public

    def __getattr__(self, name: str) -> Any:
        if name == "seed":
            raise SecretError(NO_SEED)
        return super().__getattr__(name)  # type: ignore[misc]


class Contexts:
    """This makes each party's `Setup` from the simulation's."""

    def __init__(self, setup: Setup, streams: Streams) -> None:
        self._public = setup._replace(
            scenario=PublicScenario.of(setup.scenario), first_weights=setup.first_weights.copy(), streams=None
        )
        self._permit, self._nonce = permit_over(streams, BUILT_IN_STREAMS, SIMULATOR_LABELS), setup.schedule.nonce

    def with_own_copies(self) -> "Contexts":
        """Returns contexts whose public objects no other party holds, so that a cheat cannot write into theirs."""
        other, own = copy.copy(self), copy.deepcopy({name: getattr(self._public, name) for name in _WRITABLE})
        other._public = self._public._replace(**own)
        return other

    def of(self, party: Party) -> Setup:
        return Setup._make((*self._public[:-1], PartyStreams(party, self._permit, self._nonce)))


def party_named(name: str) -> Party:
    role, _, index = name.rpartition("-")
    return Party(name, ()) if name == PARAMETER_SERVER else Party(sys.intern(role), (int(index),))
