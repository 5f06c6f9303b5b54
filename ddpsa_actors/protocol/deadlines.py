"""Until when each message is of use, which is how long it is kept in a queue or sent again."""

import math

from ddpsa_actors.protocol.messages import GlobalModel, Holdings, Opening, PlainUpdate, Share
from ddpsa_actors.protocol.screening import OpenRound
from ddpsa_actors.runtime.messages import Message

_DEADLINES = {Opening: 1, GlobalModel: 1, Share: 1, PlainUpdate: 1, Holdings: 2}
_WHOLE_ROUND = 4


def deadline_of(message: Message, latest: OpenRound, deadline: int) -> float:
    if message.round != latest.round:
        return -math.inf
    return latest.opened_at + deadline * _DEADLINES.get(type(message), _WHOLE_ROUND)
