"""What each party is given: all that is public, and its own randomness."""

import sys
from typing import Any

from ddpsa_actors.errors import SecretError
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.party_streams import NO_SEED, SIMULATOR, Party, PartyStreams, permit_over
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario

BUILT_IN_STREAMS = {
    **dict.fromkeys(("sample", "noise", "mask"), "client"),
    **dict.fromkeys(("cohort", "central-noise", "tag-key"), PARAMETER_SERVER),
    "server-noise": "server",
    **dict.fromkeys(("synthetic", "devices"), SIMULATOR),
}
"""The role that owns each purpose for which a run draws. The split, the partition and the first model are public."""
SIMULATOR_LABELS = frozenset({"torch", "link", "dropout"})
"""The simulator draws these without an index, so a party's indexed draws of those names are other numbers."""


class PublicScenario(Scenario):
    """A scenario without its seed."""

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
    """Makes each party's `Setup` from the simulation's."""

    def __init__(self, setup: Setup, streams: Streams) -> None:
        public = setup._replace(scenario=PublicScenario.of(setup.scenario), first_weights=setup.first_weights.copy())
        place = Setup._fields.index("streams")
        self._before_streams, self._after_streams = public[:place], public[place + 1 :]
        self._permit = permit_over(streams, BUILT_IN_STREAMS, SIMULATOR_LABELS)

    def of(self, party: Party) -> Setup:
        # `_replace` would be half the cost of a new client.
        return tuple.__new__(Setup, (*self._before_streams, PartyStreams(party, self._permit), *self._after_streams))


def party_named(name: str) -> Party:
    role, _, index = name.rpartition("-")
    return Party(name, ()) if name == PARAMETER_SERVER else Party(sys.intern(role), (int(index),))
