"""The classes that users derive from to change what a party does, and the messages that parties exchange."""

from ddpsa_actors.actors import messages
from ddpsa_actors.actors.cast import Cast, ParameterServer
from ddpsa_actors.protocols.multi_server.server import Server
from ddpsa_actors.rounds.client import Client, ClientSteps

__all__ = ["Cast", "Client", "ClientSteps", "ParameterServer", "Server", "messages"]
