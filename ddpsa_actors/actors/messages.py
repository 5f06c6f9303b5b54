"""Every kind of message that a user's actor can send or receive. Derive a kind of your own from `Message`."""

from ddpsa_actors.federation.buffering import Declines
from ddpsa_actors.federation.messages import Deadline, Garbled, GlobalModel, NextRound
from ddpsa_actors.protocols.multi_server.buffered import Arrivals, Awaited, BufferRequest
from ddpsa_actors.protocols.multi_server.messages import Holdings, Opening, Share, ShareSum, SumRequest
from ddpsa_actors.protocols.unshared.protocol import PlainUpdate
from ddpsa_actors.runtime.messages import Message

__all__ = [
    "Arrivals",
    "Awaited",
    "BufferRequest",
    "Deadline",
    "Declines",
    "Garbled",
    "GlobalModel",
    "Holdings",
    "Message",
    "NextRound",
    "Opening",
    "PlainUpdate",
    "Share",
    "ShareSum",
    "SumRequest",
]
