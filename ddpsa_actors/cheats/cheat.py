"""A cheat is a subclass of its party's actor, so it has that party's view and no more."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.protocol.client import Client
from ddpsa_actors.protocol.parameter_server import ParameterServer
from ddpsa_actors.protocol.server import Server
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.names import PARAMETER_SERVER

BUILT_IN_ACTORS: dict[str, type[Actor]] = {"client": Client, "server": Server, PARAMETER_SERVER: ParameterServer}
Success = Callable[[Evaluator, Floats], float | None]


class Behaviour(NamedTuple):
    """Made from an adversary's settings and the problem, of which it may keep only what is public."""

    actor: type[Actor]
    success: Success | None = None
    """How far the trained weights do what it wanted."""
    shows_in: type[Message] = Message
    """It has acted once it has sent one."""


class Cheat(NamedTuple):
    settings: tables.Adversary
    behaviour: Behaviour


class Cheats:
    """Which class plays a cheating party in each round. Several cheats of one party are layered."""

    def __init__(self, cheats: Sequence[Cheat] = ()) -> None:
        self.all = cheats
        self._by_actor: dict[str, list[Cheat]] = defaultdict(list)
        for cheat in cheats:
            for name in dict.fromkeys(cheat.settings.actors):
                self._by_actor[name].append(cheat)

    def classes_of(self, name: str, round: int | None = None) -> tuple[Any, ...]:
        """In that round, or in any."""
        own = self._by_actor.get(name, ())
        return tuple(each.behaviour.actor for each in own if round is None or each.settings.holds_in(round))

    def playing(self, name: str, honest: Any) -> type[Any]:
        """One object plays the party throughout. Each message gives it the class for that message's round."""
        if name not in self._by_actor:
            return honest
        every = (*self.classes_of(name), honest)
        remembers = tuple(dict.fromkeys(attribute for each in every for attribute in each.remembers))
        # What is remembered of a cheat must be there in honest rounds too.
        defaults = {each: getattr(kind, each) for kind in every for each in remembers if each in vars(kind)}

        async def receive(actor: Actor, sender: str, message: Message) -> None:
            kind: Any = layered(*self.classes_of(name, message.round), honest)
            actor.__class__ = switching(kind)
            await kind.receive(actor, sender, message)

        @cache
        def switching(kind: Any) -> type[Any]:
            return type(kind.__name__, (kind,), defaults | {"receive": receive, "remembers": remembers})

        first: Any = layered(*every)
        return switching(first)


@lru_cache(maxsize=256)
def layered(*kinds: Any) -> type[Any]:
    """A class that derives from them all, the first one first."""
    bases = [each for each in dict.fromkeys(kinds) if not any(each in other.__mro__[1:] for other in kinds)]
    return bases[0] if len(bases) == 1 else type(bases[0].__name__, tuple(bases), {})
