"""Under Shamir, the parameter server asks a second group of servers for the sum without one client."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ddpsa_actors.cheats.cheat import Behaviour
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.protocol.messages import SumRequest
from ddpsa_actors.protocol.parameter_server import ParameterServer
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario import tables


def splitting_sets(settings: tables.Adversary, problem: Problem) -> Behaviour:
    class SplitsSets(ParameterServer):
        second_group: Sequence[str] = ()

        def broadcast(self, recipients: Iterable[str], message: Message) -> None:
            names, scheme = list(recipients), self.setup.scheme
            if isinstance(message, SumRequest) and scheme and len(names) >= 2 * scheme.threshold:
                names, second = names[: -scheme.threshold], names[-scheme.threshold :]
                fewer = tuple(each for each in message.clients if each != settings.target)
                super().broadcast(second, replace(message, clients=fewer))
                self.second_group = second
            super().broadcast(names, message)

        def wait_for(self, kind: type[Message], senders: Iterable[str], enough: int, deadlines: int) -> None:
            senders = [each for each in senders if each not in self.second_group]
            super().wait_for(kind, senders, min(enough, len(senders)), deadlines)
            self.second_group = ()

    return Behaviour(SplitsSets, shows_in=SumRequest)
