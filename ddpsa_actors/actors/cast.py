"""Which class plays each role."""

from dataclasses import dataclass, fields
from itertools import takewhile

from ddpsa_actors.errors import InputError
from ddpsa_actors.federation.private_sum import Client, ParameterServer
from ddpsa_actors.protocols.multi_server.protocol import Server
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_subclass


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

    def outside_training(self) -> "Cast":
        """Returns the classes for the sums of statistics and evaluation.

        A class that was written for gradients could spoil those unnoticed, so it plays only if one of them says so. A
        client that changes nothing but its `steps` always plays.
        """
        own = {name for kind in takewhile(lambda kind: kind is not Client, self.client.mro()) for name in vars(kind)}
        has_only_steps = all(name == "steps" or not callable(getattr(self.client, name, None)) for name in own)
        is_safe = has_only_steps and self.replacements().keys() <= {"client"}
        return self if is_safe or any(kind.plays_every_sum for kind in vars(self).values()) else Cast()

    def replacements(self) -> dict[str, type]:
        """Returns the classes that are not the built-in ones, by the name of their field."""
        return {role: kind for role, kind in vars(self).items() if kind is not getattr(Cast, role)}


def cast_for(scenario: Scenario, given: Cast | None) -> Cast:
    """Takes the caller's classes first, then the scenario's, and then the built-in ones."""
    named = {
        role: load_subclass(reference, f"actors.{role}", getattr(Cast, role))
        for role, reference in scenario.actors.classes.items()
    }
    return Cast(**(named | (given.replacements() if given else {})))


def custom_receivers(cast: Cast) -> list[str]:
    """Returns the roles whose class has a `receive` of its own."""
    custom = [role for role, kind in vars(cast).items() if kind.receive is not getattr(Cast, role).receive]
    return [role.replace("_", "-") for role in custom]


def custom_classes(cast: Cast) -> list[str]:
    """Returns the names of the user's classes, on which a stated epsilon rests."""
    return [kind.__name__ for kind in cast.replacements().values()]
