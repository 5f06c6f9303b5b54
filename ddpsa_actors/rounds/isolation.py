"""What each party can reach: all that is public, its own random streams, and its own records.

Anything else is held in closures, so that no attribute of a party leads to it.
"""

import copy
import sys
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import SecretError
from ddpsa_actors.learning.clipped_sums import Batch, Clipped
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import Inputs, tensors_of
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.rounds.compressing import CompressingLearner
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.runtime.streams import NO_SEED, SIMULATOR, Party, PartyStreams, Streams, permit_over
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.encoding import Encoding

BUILT_IN_STREAMS = {
    **dict.fromkeys(("sample", "noise", "mask"), "client"),
    **dict.fromkeys(("cohort", "central-noise", "tag-key"), PARAMETER_SERVER),
    "server-noise": "server",
    **dict.fromkeys(("synthetic", "devices"), SIMULATOR),
}
"""The role that owns each purpose for which a run draws. The split, the partition and the first model are public."""
SIMULATOR_LABELS = frozenset({"torch", "link", "dropout"})
"""The simulator draws these without an index, so a party's indexed draws of those names are other numbers."""
_WRITABLE = "record_counts", "first_weights", "plan", "scheme", "encoding", "optimizer", "protocol", "defences"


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
        public = setup._replace(scenario=PublicScenario.of(setup.scenario), first_weights=setup.first_weights.copy())
        place = Setup._fields.index("streams")
        self._before_streams, self._after_streams = public[:place], public[place + 1 :]
        self._permit = permit_over(streams, BUILT_IN_STREAMS, SIMULATOR_LABELS)

    def with_encoding(self, encoding: Encoding) -> "Contexts":
        other, place = copy.copy(self), Setup._fields.index("encoding")
        other._before_streams = (*self._before_streams[:place], encoding, *self._before_streams[place + 1 :])
        return other

    def with_own_copies(self) -> "Contexts":
        """Returns contexts whose public objects no other party holds, so that a cheat cannot write into theirs."""
        other, setup = copy.copy(self), self.of(Party(SIMULATOR, ()))
        own = setup._replace(**copy.deepcopy({name: getattr(setup, name) for name in _WRITABLE}))
        place = Setup._fields.index("streams")
        other._before_streams, other._after_streams = own[:place], own[place + 1 :]
        return other

    def of(self, party: Party) -> Setup:
        # `_replace` would be half the cost of a new client.
        return tuple.__new__(Setup, (*self._before_streams, PartyStreams(party, self._permit), *self._after_streams))


def party_named(name: str) -> Party:
    role, _, index = name.rpartition("-")
    return Party(name, ()) if name == PARAMETER_SERVER else Party(sys.intern(role), (int(index),))


class OwnRecords:
    """This is the learner as `ClientSteps` has it, which reaches the records of the batch in hand and no others."""

    def __init__(self, learner: Learner, party: Party, compressing: CompressingLearner | None = None) -> None:
        def learner_for(clients: Collection[int]) -> Learner:
            party.require_own(clients, "the records")
            return learner

        def rows(side: str, index: Any) -> Inputs:
            records = getattr(learner, side)
            asked = torch.arange(len(records), device=records.device)[index[0] if isinstance(index, tuple) else index]
            learner_for(learner.problem.dataset.clients_of(asked.numpy(force=True)))
            return records[index].clone()

        def source_for(clients: Collection[int]) -> Any:
            party.require_own(clients, "the records")
            return compressing or learner

        self._learner_for, self._source_for = learner_for, source_for
        self.x, self.y = (
            _Rows(learner.x, lambda index: rows("x", index)),
            _Rows(learner.y, lambda index: rows("y", index)),
        )

    def clipped(self, batch: Batch, clipper: Clipper) -> Clipped:
        return self._source_for(batch.clients).clipped(batch, clipper)

    def compressed(self, clipped: Clipped, batch: Batch) -> Floats:
        return self._source_for(batch.clients).compressed(clipped, batch)

    @cached_property
    def engine(self) -> GradientEngine:
        """Returns an engine of its own, since the learner's model may hold another client's local weights."""
        return self._learner_for(()).new_engine()


class _Rows:
    """This is indexed like a tensor of all training records, which lie sorted by client."""

    def __init__(self, like: Inputs, take: Callable[[Any], Inputs]) -> None:
        first = tensors_of(like)[0]
        self.shape, self.dtype, self.device, self._take = first.shape, first.dtype, first.device, take

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Inputs:
        return self._take(index)
