"""A cheat replaces stages of its client, or changes what its party sends. It has that party's view and no more."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.errors import UnencodableError
from ddpsa_actors.federation.events import Prepared, SatOut, Update
from ddpsa_actors.federation.executor import Change, Executor
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.private_sum import Client, ClientSteps, Stages
from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.state import State, merged_state
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.names import client_name

Outgoing = Iterable[tuple[str, Message]]


class Cheat:
    """It is made from one table of [[adversaries]], and may keep only what is public of the problem.

    Each of its parties has a copy. The methods change nothing until a subclass overrides them.
    """

    shows_in: ClassVar[type[Message]] = Message
    """The cheat has acted in a round once it has sent a message of this kind."""
    actor: type[Any] | None = None
    """A user's class that plays the party in its rounds."""
    success: Callable[[Evaluator, Floats], float | None] | None = None
    """It says how far the trained weights do what the cheat wanted."""
    memory: State
    """What its party keeps between rounds. All of that party's cheats share it, and a checkpoint holds it."""

    def __init__(self, settings: tables.Adversary, problem: Problem) -> None:
        self.settings = settings

    def poisoned(self, learner: Learner) -> Learner:
        """Returns a learner with the records that a cheating client trains on."""
        return learner

    def stages(self, stages: Stages) -> Stages:
        return stages

    def outgoing(self, party: Any, received: Message, outbox: Outgoing) -> Outgoing:
        """Returns what the party sends in place of its honest answer to one message."""
        return outbox


class Cheats:
    """These are a run's cheats.

    Of several that one party has in a round, the first listed changes its stages last and its outbox first.
    """

    def __init__(self, cheats: Sequence[Cheat] = ()) -> None:
        self.all = cheats
        self._numbers: dict[str, list[int]] = defaultdict(list)
        for number, cheat in enumerate(cheats):
            for name in dict.fromkeys(cheat.settings.actors):
                self._numbers[name].append(number)

    def of(self, name: str) -> list[Cheat]:
        return [self.all[number] for number in self._numbers.get(name, ())]

    def numbers_in(self, name: str, round: int) -> list[int]:
        return [number for number in self._numbers.get(name, ()) if self.all[number].settings.holds_in(round)]


class PartyAmongCheats:
    """This stands around an actor in a run with cheats, and hands its mail and its outbox to any that it has."""

    def __init__(self, honest: Actor, cheats: Sequence[Cheat], create: Callable[[type[Any]], Actor]) -> None:
        self.honest, self.outbox, self._cheats = honest, honest.outbox, list(map(copy.copy, cheats))
        self._actors = {cheat: create(cheat.actor) for cheat in self._cheats if cheat.actor}
        for actor in self._actors.values():  # They take turns as one party, so they have one set of attributes.
            vars(honest).update(vars(actor), outbox=self.outbox)
            actor.__dict__ = vars(honest)
        self._memory: State = {}
        for cheat in self._cheats:
            cheat.memory = self._memory

    async def receive(self, sender: str, message: Message) -> None:
        cheats = [cheat for cheat in self._cheats if cheat.settings.holds_in(message.round)]
        party: Any = next((self._actors[cheat] for cheat in cheats if cheat.actor), self.honest)
        sent = len(self.outbox)
        try:
            await party.receive(sender, message)
        except UnencodableError:  # Cheats have led the model to where an update does not fit the ring.
            if not isinstance(party, Client):
                raise
            party.report(SatOut(party.round))
        outgoing: Outgoing = self.outbox[sent:]
        for cheat in cheats:
            outgoing = cheat.outgoing(party, message, outgoing)
        self.outbox[sent:] = outgoing

    def checkpoint_state(self) -> State:
        return self._memory | merged_state([self.honest, *self._actors.values()])

    def restore_state(self, state: State) -> None:
        for actor in (self.honest, *self._actors.values()):
            actor.restore_state(state)
        self._memory.update({name: state[name] for name in sorted(state.keys() - self.checkpoint_state())})


class CheatingExecutors:
    """They compute each cheating client alone, with the stages and the records of its cheats."""

    def __init__(
        self,
        cheats: Cheats,
        honest: Executor,
        learner: Learner,
        create: Callable[[type[ClientSteps], Learner, Sequence[Change]], Executor],
    ) -> None:
        self._cheats, self._honest, self._learner, self._create = cheats, honest, learner, create
        self.by_name: dict[str, Executor] = {}
        """An executor's name lists the numbers of its cheats."""

    def update_for(self, client: int, request: GlobalModel) -> Update:
        if numbers := self._cheats.numbers_in(client_name(client), request.round):
            return self.named(json.dumps(numbers)).update_alone(client, request)
        return self._honest.update_for(client, request)

    def named(self, name: str) -> Executor:
        if name not in self.by_name:
            cheats, learner = [self._cheats.all[number] for number in json.loads(name)], self._learner
            for cheat in cheats:
                learner = cheat.poisoned(learner)
            own = (cheat.actor.steps for cheat in cheats if cheat.actor and cheat.actor.steps is not ClientSteps)
            changes = [_past_the_rings_edge, *(cheat.stages for cheat in reversed(cheats))]
            self.by_name[name] = self._create(next(own, type(self._honest.steps)), learner, changes)
        return self.by_name[name]


def _past_the_rings_edge(stages: Stages) -> Stages:
    """A cheating client does not keep to its part of the ring."""

    def encode(prepared: Prepared) -> Words:
        if prepared.integer_noisy is not None:
            return stages.encode(prepared)
        return stages.steps.setup.encoding.at(prepared.batch.bounds).encode_sum(prepared.noisy)

    return stages._replace(encode=encode)
