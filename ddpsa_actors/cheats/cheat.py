"""A cheat is a subclass of its party's actor, so it has that party's view and no more."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from ddpsa_actors.actors.cast import ParameterServer
from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.errors import UnencodableError
from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.rounds.client import Client, ClientSteps, Executor
from ddpsa_actors.rounds.events import SatOut, Update
from ddpsa_actors.rounds.executor import BatchExecutor
from ddpsa_actors.rounds.isolation import Contexts
from ddpsa_actors.rounds.messages import GlobalModel
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.runtime.actor import Actor, layered
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.modes import names_a_class
from ddpsa_actors.scenario.names import client_name, role_of
from ddpsa_actors.sharing.encoding import FixedPoint

Success = Callable[[Evaluator, Floats], float | None]


class Behaviour(NamedTuple):
    """A behaviour is made from an adversary's settings and the problem, of which it may keep only what is public."""

    actor: Any
    """A subclass of its party's actor."""
    success: Success | None = None
    """How far the trained weights do what it wanted."""
    shows_in: type[Message] = Message
    """The cheat has acted in a round once it has sent a message of this kind."""
    poison: Callable[[Learner], Learner] | None = None
    """It gives a client's learner the records that the cheat trains on."""


class Cheat(NamedTuple):
    settings: tables.Adversary
    behaviour: Behaviour


class Cheats:
    """This decides which class plays a cheating party in each round. Several cheats of one party are layered."""

    def __init__(self, cheats: Sequence[Cheat] = (), precautions: Mapping[str, type] | None = None) -> None:
        """`precautions` has, by role, what the parties do differently because there are cheats."""
        self.all, self._precautions = cheats, precautions or {}
        self._by_actor: dict[str, list[Cheat]] = defaultdict(list)
        for cheat in cheats:
            for name in dict.fromkeys(cheat.settings.actors):
                self._by_actor[name].append(cheat)

    def behaviours_of(self, name: str, round: int | None = None) -> tuple[Behaviour, ...]:
        """Returns what the party does in that round, or in any."""
        own = self._by_actor.get(name, ())
        return tuple(each.behaviour for each in own if round is None or each.settings.holds_in(round))

    def of_clients(self, rounds: int) -> set[tuple[Behaviour, ...]]:
        """Returns each combination of behaviours that some client has in some round."""
        alike = {tuple(map(id, own)): name for name, own in self._by_actor.items() if role_of(name) == "client"}
        return {self.behaviours_of(name, round) for name in alike.values() for round in range(1, rounds + 1)} - {()}

    def around(
        self, honest: BatchExecutor, kind: type[ClientSteps], setup: Setup, contexts: Contexts, learner: Learner
    ) -> Executor:
        """Returns an executor that computes each cheating client alone, with its own steps and records."""
        return _CheatingExecutor(self, honest, kind, setup, contexts, learner) if self.all else honest

    def contexts_of(self, name: str, usual: Contexts) -> Contexts:
        is_custom = name in self._by_actor and any(names_a_class(each.settings.does) for each in self._by_actor[name])
        return usual.with_own_copies() if is_custom else usual

    def playing(self, name: str, honest: Any) -> type[Any]:
        """One object plays the party throughout. Each message gives it the class for that message's round."""
        if not self.all:
            return honest
        precaution = self._precautions.get(role_of(name))

        def class_in(round: int | None) -> Any:
            kind: Any = layered(*(each.actor for each in self.behaviours_of(name, round)), honest)
            return _with_precaution(precaution, kind) if precaution else kind

        if name not in self._by_actor:
            return class_in(None)
        every = (*(each.actor for each in self.behaviours_of(name)), honest)
        remembers = tuple(dict.fromkeys(attribute for each in every for attribute in each.remembers))
        # What is remembered of a cheat must be there in honest rounds too.
        defaults = {each: getattr(kind, each) for kind in every for each in remembers if each in vars(kind)}

        async def receive(actor: Actor, sender: str, message: Message) -> None:
            kind = class_in(message.round)
            actor.__class__ = switching(kind)
            await kind.receive(actor, sender, message)

        @cache
        def switching(kind: Any) -> type[Any]:
            return type(kind.__name__, (kind,), defaults | {"receive": receive, "remembers": remembers})

        return switching(class_in(None))


@lru_cache(maxsize=256)
def _with_precaution(precaution: type, kind: type) -> type:
    return type(kind.__name__, (precaution, kind), {})


class _CheatingExecutor:
    def __init__(
        self,
        cheats: Cheats,
        honest: BatchExecutor,
        kind: type[ClientSteps],
        setup: Setup,
        contexts: Contexts,
        learner: Learner,
    ) -> None:
        self._contexts, self._encoding = contexts, setup.encoding
        if isinstance(setup.encoding, FixedPoint):
            self._encoding = _Wrapping(**vars(setup.encoding))
        self._cheats, self._honest, self._kind, self._setup, self._learner = cheats, honest, kind, setup, learner
        self._executors: dict[tuple[Behaviour, ...], BatchExecutor] = {}

    def update_for(self, client: int, model: GlobalModel) -> Update:
        if not (behaviours := self._cheats.behaviours_of(client_name(client), model.round)):
            return self._honest.update_for(client, model)
        return self._executor_for(behaviours).update_alone(client, model)

    def all_steps(self) -> dict[str, ClientSteps]:
        found, numbers = self._honest.all_steps(), [each.behaviour for each in self._cheats.all]
        for behaviours in self._combinations:
            (found[str([numbers.index(each) for each in behaviours])],) = (
                self._executor_for(behaviours).all_steps().values()
            )
        return found

    @cached_property
    def _combinations(self) -> set[tuple[Behaviour, ...]]:
        """Finding them walks all rounds, and every checkpoint asks."""
        return self._cheats.of_clients(self._setup.scenario.training.rounds)

    def _executor_for(self, behaviours: tuple[Behaviour, ...]) -> BatchExecutor:
        if behaviours not in self._executors:
            self._executors[behaviours] = self._new_executor(behaviours)
        return self._executors[behaviours]

    def _new_executor(self, behaviours: tuple[Behaviour, ...]) -> BatchExecutor:
        learner = self._learner
        for poison in filter(None, (each.poison for each in behaviours)):
            learner = poison(learner)
        kind = layered(*(each.actor.steps for each in behaviours), self._kind)
        with learner.torch_scope():
            contexts = self._contexts.with_encoding(self._encoding).with_own_copies()
            return BatchExecutor(kind, self._setup, contexts, learner, self._honest.compressors)


class _Wrapping(FixedPoint):
    """A cheat's encoding does not keep to its part of the ring."""

    def encode(self, values: Floats) -> Words:
        return self.encode_sum(values)


class SitsOut(Client):
    """Cheats may lead the model to where an honest update does not fit the ring. The client then skips the round."""

    async def receive(self, sender: str, message: Message) -> None:
        try:
            await super().receive(sender, message)
        except UnencodableError:
            self.report(SatOut(self.round))


class AddsNoiseInTheRing(ParameterServer):
    """A cheat can push a sum to the ring's edge, where the decoded sum would show its sign. So noise comes first."""

    _opened: Words | None = None

    def _decode(self, total: Words) -> Floats:
        self._opened = total
        return super()._decode(total)

    def _with_central_noise(self, total: Floats) -> Floats:
        if self._opened is None:
            return super()._with_central_noise(total)
        encoding = self.setup.encoding.at(self.bounds)
        noise = super()._with_central_noise(total - encoding.decode(self._opened))
        return encoding.decode(encoding.ring.add(self._opened, encoding.encode_sum(noise)))
