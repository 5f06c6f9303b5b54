"""The classes that users derive from to change what a party does, and the messages that parties exchange."""

from ddpsa_actors.actors import messages
from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.federation.buffering import BufferingParameterServer
from ddpsa_actors.federation.private_sum import Client, ClientSteps, ParameterServer
from ddpsa_actors.protocols.multi_server.buffered import BufferingServer
from ddpsa_actors.protocols.multi_server.protocol import Server

__all__ = [
    "BufferingParameterServer",
    "BufferingServer",
    "Cast",
    "Client",
    "ClientSteps",
    "ParameterServer",
    "Server",
    "messages",
]
