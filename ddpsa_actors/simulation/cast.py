"""Which class plays each role."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from ddpsa_actors.cheats.cheat import Cheats, layered
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.protocol.batched_updates import CheatingSteps, OwnUpdates
from ddpsa_actors.protocol.client import Client
from ddpsa_actors.protocol.client_steps import StepsRunner
from ddpsa_actors.protocol.contexts import Contexts, party_named
from ddpsa_actors.protocol.parameter_server import ParameterServer
from ddpsa_actors.protocol.server import Server
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.party_streams import Party
from ddpsa_actors.runtime.port import Port
from ddpsa_actors.scenario.names import client_name
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_subclass


@dataclass(frozen=True)
class Cast:
    """Subclasses to run in place of the stock actors."""

    client: type[Client] = Client
    server: type[Server] = Server
    parameter_server: type[ParameterServer] = ParameterServer

    def __post_init__(self) -> None:
        for role in fields(self):
            given, built_in = getattr(self, role.name), getattr(Cast, role.name)
            if not (isinstance(given, type) and issubclass(given, built_in)):
                raise InputError(f"Cast.{role.name} must be a subclass of {built_in.__name__}, not {given!r}.")

    def create(
        self, port: Port, contexts: Contexts, updates_of: Callable[[Party, str], OwnUpdates], cheats: Cheats, name: str
    ) -> Actor:
        party = party_named(name)
        if party.role == "client":
            return cheats.playing(name, self.client)(name, port, contexts.of(party), updates_of(party, name))
        honest = self.server if party.role == "server" else self.parameter_server
        return cheats.playing(name, honest)(name, port, contexts.of(party))

    def replacements(self) -> dict[str, type]:
        return {role: kind for role, kind in vars(self).items() if kind is not getattr(Cast, role)}


def cast_for(scenario: Scenario, given: Cast | None) -> Cast:
    """The caller's classes, then the scenario's, then the stock ones."""
    named = {
        role: load_subclass(reference, f"actors.{role}", getattr(Cast, role))
        for role, reference in scenario.actors.model_dump(exclude_none=True).items()
    }
    return Cast(**(named | (given.replacements() if given else {})))


def custom_receivers(cast: Cast) -> list[str]:
    """The roles whose class has a `receive` of its own."""
    own = [role for role, kind in vars(cast).items() if kind.receive is not getattr(Cast, role).receive]
    return [role.replace("_", "-") for role in own]


def custom_classes(cast: Cast) -> list[str]:
    """The names of those on which a stated epsilon rests."""
    return [kind.__name__ for kind in cast.replacements().values()]


def cheating_steps(cast: Cast, cheats: Cheats, contexts: Contexts, learner: Learner) -> CheatingSteps | None:
    @cache
    def runner(classes: tuple[Any, ...]) -> StepsRunner:
        with learner.torch_scope():
            kinds: list[Any] = [each.steps for each in (*classes, cast.client)]
            return StepsRunner(layered(*kinds), contexts, learner, may_wrap=True)

    def steps_for(client: int, round: int) -> StepsRunner | None:
        classes = cheats.classes_of(client_name(client), round)
        return runner(classes) if classes else None

    return steps_for if cheats.all else None
