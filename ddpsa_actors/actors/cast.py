"""Which class plays each role."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

from ddpsa_actors.errors import InputError
from ddpsa_actors.protocols.multi_server.invariants import MULTI_SERVER_INVARIANTS
from ddpsa_actors.protocols.multi_server.parameter_server import MultiServerParameterServer
from ddpsa_actors.protocols.multi_server.server import Server
from ddpsa_actors.protocols.unshared.protocol import UnsharedParameterServer
from ddpsa_actors.rounds.client import Client, OwnUpdates
from ddpsa_actors.rounds.isolation import Contexts, party_named
from ddpsa_actors.rounds.protocol import AggregationProtocol, Defence
from ddpsa_actors.runtime.actor import Actor, Port, layered
from ddpsa_actors.runtime.streams import Party
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_subclass


class ParameterServer(MultiServerParameterServer, UnsharedParameterServer):
    """The parameter server opens each round, gets the sum of the updates, and steps the model. Derive from it freely.

    With sharing, `proceed` leads to `request_sums` and then `reconstruct`. Without, it leads to `add_plain_updates`.
    Either way the round ends in `release` or `abort`. `self.weights` is [parameters], and `self.bounds` is [groups]
    or None.
    """

    # These two bases are here because their methods are released. `with_protocol` adds those of any other protocol.


BUILT_IN_ACTORS: dict[str, type[Actor]] = {"client": Client, "server": Server, PARAMETER_SERVER: ParameterServer}
INVARIANTS_OF_PROTOCOLS = MULTI_SERVER_INVARIANTS


class Understudies(Protocol):
    """They may give a party another class than the cast's, as cheats do."""

    def playing(self, name: str, honest: type[Any]) -> type[Any]: ...

    def contexts_of(self, name: str, usual: Contexts) -> Contexts: ...


@dataclass(frozen=True)
class Cast:
    """A cast names your subclasses of the three actors, to run in place of the built-in ones. Pass it as `actors=`.

    With any of them, epsilon is an unverified claim, since the ledger describes the built-in actors.
    """

    client: type[Client] = Client
    server: type[Server] = Server
    parameter_server: type[ParameterServer] = ParameterServer

    def __post_init__(self) -> None:
        for role in fields(self):
            given, built_in = getattr(self, role.name), getattr(Cast, role.name)
            if not (isinstance(given, type) and issubclass(given, built_in)):
                raise InputError(f"Cast.{role.name} must be a subclass of {built_in.__name__}, not {given!r}.")

    def create(
        self,
        port: Port,
        contexts: Contexts,
        updates_of: Callable[[Party, str], OwnUpdates],
        cheats: Understudies,
        name: str,
    ) -> Actor:
        """Returns the actor of that name, with its own view of the setup. The simulator calls this on first use."""
        party, contexts = party_named(name), cheats.contexts_of(name, contexts)
        if party.role == "client":
            return cheats.playing(name, self.client)(name, port, contexts.of(party), updates_of(party, name))
        honest = self.server if party.role == "server" else self.parameter_server
        return cheats.playing(name, honest)(name, port, contexts.of(party))

    def replacements(self) -> dict[str, type]:
        """Returns the classes that are not the built-in ones, by the name of their field."""
        return {role: kind for role, kind in vars(self).items() if kind is not getattr(Cast, role)}


def cast_for(scenario: Scenario, given: Cast | None) -> Cast:
    """Takes the caller's classes first, then the scenario's, and then the built-in ones."""
    named = {
        role: load_subclass(reference, f"actors.{role}", getattr(Cast, role))
        for role, reference in scenario.actors.model_dump(exclude_none=True).items()
    }
    return Cast(**(named | (given.replacements() if given else {})))


def with_protocol(protocol: AggregationProtocol, defences: Sequence[Defence], cast: Cast) -> Cast:
    """Returns the cast with the steps of the defences and the protocol beneath each class that lacks them."""
    for role, kind in (
        each for actors in (*(part.actors for part in defences), protocol.actors) for each in actors.items()
    ):
        name = role.replace("-", "_")
        cast = replace(cast, **{name: layered(getattr(cast, name), kind)})
    return cast


def custom_receivers(cast: Cast) -> list[str]:
    """Returns the roles whose class has a `receive` of its own."""
    custom = [role for role, kind in vars(cast).items() if kind.receive is not getattr(Cast, role).receive]
    return [role.replace("_", "-") for role in custom]


def custom_classes(cast: Cast) -> list[str]:
    """Returns the names of the user's classes, on which a stated epsilon rests."""
    return [kind.__name__ for kind in cast.replacements().values()]
