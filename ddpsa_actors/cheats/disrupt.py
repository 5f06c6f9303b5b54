"""Any party alters, replays, withholds or invents messages at random. `ddpsa check --cheats` plays it."""

from dataclasses import replace
from typing import Any

from ddpsa_actors.cheats.cheat import BUILT_IN_ACTORS, Behaviour
from ddpsa_actors.cheats.forgery import altered, invented, one_of
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of

_KEPT = 8
_MOVES = "alter", "replay", "withhold", "invent"


def disrupting(settings: tables.Adversary, problem: Problem) -> Behaviour:
    built_in: Any = BUILT_IN_ACTORS[settings.role]

    class Disrupts(built_in):  # type: ignore[misc]
        remembers = (*built_in.remembers, "sends", "seen")
        sends = 0
        seen: tuple[Message, ...] = ()
        """The latest that it sent or received."""

        async def receive(self, sender: str, message: Message) -> None:
            self.seen = (*self.seen[1 - _KEPT :], message)
            await super().receive(sender, message)

        def send(self, recipient: str, message: Message) -> None:
            self.sends += 1
            index = 0 if self.name == PARAMETER_SERVER else index_of(self.name)
            dice = self.setup.streams.generator(f"disrupt-{settings.role}/{self.sends}", index, self.round)
            move = one_of(settings.moves or _MOVES, dice) if dice.random() < (settings.chance or 0.5) else None
            if move == "alter":
                super().send(recipient, altered(message, self.setup, dice))
            elif move != "withhold":
                super().send(recipient, message)
            self.seen = (*self.seen[1 - _KEPT :], message)
            if move == "replay":
                earlier = one_of(self.seen, dice)
                super().send(recipient, replace(earlier, round=one_of([earlier.round, self.round], dice)))
            elif move == "invent":
                victim, forgery = invented(self.round, self.now, self.setup, dice)
                if victim != self.name:
                    super().send(victim, forgery)

    return Behaviour(Disrupts)
