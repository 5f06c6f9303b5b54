"""The classes from which a protocol is made. The built-in protocols are in the folders beside this file."""

from ddpsa_actors.federation.inbox import Party, Peer
from ddpsa_actors.federation.messages import CheckedMessage, Deadline, GlobalModel, Route, Vector
from ddpsa_actors.federation.protocol import Aborted, ClientPart, Protocol, Wait
from ddpsa_actors.privacy.guarantee import Trust

__all__ = [
    "Aborted",
    "CheckedMessage",
    "ClientPart",
    "Deadline",
    "GlobalModel",
    "Party",
    "Peer",
    "Protocol",
    "Route",
    "Trust",
    "Vector",
    "Wait",
]
