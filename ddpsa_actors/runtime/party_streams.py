"""A party's own random streams. Asking for anyone else's is an error."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from ddpsa_actors.arrays import Words
from ddpsa_actors.errors import SecretError
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.names import PARAMETER_SERVER

PUBLIC, SIMULATOR = "everyone", "simulator"
NO_SEED = "it asked for the seed, from which every other party's streams follow. Draw from self.setup.streams."


@dataclass(slots=True)
class Party:
    """One party, or the clients of the batch that is being computed."""

    role: str
    indices: Collection[int]

    def require_own(self, indices: Collection[int], what: str) -> None:
        if indices is not self.indices and (others := set(indices).difference(self.indices)):
            raise SecretError(f"it asked for {what} of {self.role}-{min(others)}, which is another party.")


Permit = Callable[[Party, str, Sequence[int] | None], Streams]


class PartyStreams:
    """Like `Streams`. A draw that names no index is public: every party that asks for it gets the same."""

    __slots__ = ("_party", "_permit")

    def __init__(self, party: Party, permit: Permit) -> None:
        self._party, self._permit = party, permit

    def words(self, purpose: str, actors: Sequence[int], round: int, count: int) -> Words:
        return self._permit(self._party, purpose, actors).words(purpose, actors, round, count)

    def generator(self, purpose: str, actor: int | None = None, round: int = 0) -> np.random.Generator:
        streams = self._permit(self._party, purpose, None if actor is None else [actor])
        return streams.generator(purpose, actor or 0, round)

    def integer(self, label: str) -> int:
        return self._permit(self._party, label, None).integer(label)

    def chances(self, label: str) -> list[float]:
        return self._permit(self._party, label, None).chances(label)

    @property
    def seed(self) -> NoReturn:
        raise SecretError(NO_SEED)


def permit_over(streams: Streams, built_in_owners: Mapping[str, str], simulator_labels: Container[str]) -> Permit:
    """A closure, so that no attribute of a party leads to `streams`.

    Client 0 and server 0 have the same index, so each purpose belongs to one role: a new one to the first that uses it.
    """
    owners = dict(built_in_owners)

    def permit(party: Party, purpose: str, actors: Sequence[int] | None) -> Streams:
        name = purpose.partition("/")[0]
        if actors is None and name in simulator_labels:
            raise SecretError(_not_its_own(name, SIMULATOR))
        asker = PUBLIC if actors is None and name not in built_in_owners else party.role
        if (owner := owners.setdefault(name, asker)) != asker:
            raise SecretError(_not_its_own(name, owner))
        if asker not in (PUBLIC, PARAMETER_SERVER):
            party.require_own([0] if actors is None else actors, f"the {name!r} stream")
        return streams

    return permit


def _not_its_own(purpose: str, owner: str) -> str:
    if owner == PUBLIC:
        return f"it asked for a stream of its own, but {purpose!r} is public: it was drawn without an index."
    return (
        f"it asked for the {purpose!r} stream, which belongs to another party (the {owner.replace('-', ' ')}). "
        "A party draws under its own index, and for a purpose that no other role uses."
    )
