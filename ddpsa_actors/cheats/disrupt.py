"""Any party alters, replays, withholds or invents messages at random. `ddpsa check --cheats` plays it."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from ddpsa_actors.cheats.cheat import Cheat, Outgoing
from ddpsa_actors.federation.messages import Deadline, GlobalModel, NextRound
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.protocols.multi_server.defences import DIGEST_BYTES, LinearMac
from ddpsa_actors.protocols.multi_server.messages import Holdings, Opening, Share, ShareSum, SumRequest
from ddpsa_actors.protocols.unshared.protocol import PlainUpdate
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name, index_of
from ddpsa_actors.sharing.mac import KEY_BYTES
from ddpsa_actors.sharing.schemes import Scheme

_KEPT = 8
_CLIENTS_NAMED = 8
T = TypeVar("T")
Dice = np.random.Generator


class Disrupts(Cheat):
    def outgoing(self, party: Any, received: Message, outbox: Outgoing) -> Outgoing:
        self._with_seen(received)
        return (each for recipient, message in outbox for each in self._in_place_of(party, recipient, message))

    def _with_seen(self, message: Message) -> tuple[Message, ...]:
        """Returns the latest messages that its party sent or received, which now include this one."""
        seen = self.memory["seen"] = (*self.memory.get("seen", ())[1 - _KEPT :], message)
        return seen

    def _in_place_of(self, party: Any, recipient: str, message: Message) -> Outgoing:
        sends = self.memory["sends"] = self.memory.get("sends", 0) + 1
        settings, index = self.settings, 0 if party.name == PARAMETER_SERVER else index_of(party.name)
        dice = party.setup.streams.generator(f"disrupt-{settings.role}/{sends}", index, party.round)
        move = one_of(settings.moves, dice) if dice.random() < settings.chance else None
        if move != "withhold":
            yield recipient, altered(message, party.setup, dice) if move == "alter" else message
        seen = self._with_seen(message)
        if move == "replay":
            earlier = one_of(seen, dice)
            yield recipient, replace(earlier, round=one_of([earlier.round, party.round], dice))
        elif move == "invent":
            victim, forgery = invented(party.round, party.now, party.setup, dice)
            if victim != party.name:
                yield victim, forgery


def one_of(choices: Sequence[T], dice: Dice) -> T:
    return choices[int(dice.integers(len(choices)))]


def altered(message: Message, setup: Setup, dice: Dice) -> Message:
    """Returns the message with one field changed, which is seldom its round."""
    names = [each.name for each in fields(message) if getattr(message, each.name) is not None]
    names = [each for each in names if each not in ("bits", "version")]  # No party acts on these.
    name = one_of(["round", *names[1:] * 3], dice)
    return replace(message, **{name: _other_than(getattr(message, name), setup, dice)})


def _other_than(value: Any, setup: Setup, dice: Dice) -> Any:
    if isinstance(value, int):
        return value + one_of([-1, 1, -setup.deadline, 5 * setup.deadline], dice)
    if isinstance(value, bytes):
        return dice.bytes(len(value) - (dice.random() < 0.1))
    if not isinstance(value, np.ndarray):
        return one_of(
            [(*value, *_some_clients(setup, dice)), tuple(value)[1:], _some_clients(setup, dice), ("nobody",)], dice
        )
    if dice.random() < 0.1:
        return one_of([value[1:], value.astype(np.int32 if value.dtype.kind == "u" else np.complex64), None], dice)
    changed, place = value.copy(), dice.integers(len(value))
    if value.dtype.kind == "u" and setup.scheme:
        error = np.full(1, 2 ** int(dice.integers(setup.scheme.bits)), np.uint64)
        changed[place] = setup.scheme.ring.add(value[place : place + 1], error)[0]
    else:
        changed[place] = one_of([0.0, -1.0, 1e-30, 3.0, 1e30, np.inf, np.nan], dice)
    return changed


def invented(round: int, now: int, setup: Setup, dice: Dice) -> tuple[str, Message]:
    """Returns a recipient, and a message of any kind."""
    client, server = client_name(int(dice.integers(setup.clients))), one_of(setup.servers or [PARAMETER_SERVER], dice)
    clients, due, bounds = _some_clients(setup, dice), now + setup.deadline, setup.plan.first_bounds()

    tag_scheme = next((each.tag_scheme for each in setup.protocol.defences if isinstance(each, LinearMac)), None)

    def words(scheme: Scheme | None) -> Any:
        return scheme and scheme.ring.reduce(dice.integers(2**64, size=scheme.length, dtype=np.uint64))

    key, digest = dice.bytes(KEY_BYTES) if tag_scheme else None, dice.bytes(DIGEST_BYTES)
    recipient, message = one_of(
        [
            (server, Opening(round, clients, due)),
            (client, GlobalModel(round, setup.first_weights + 1, bounds, due, key=key)),
            (server, Share(round, words(setup.scheme), tags=words(tag_scheme), digest=digest)),
            (PARAMETER_SERVER, PlainUpdate(round, dice.normal(size=setup.plan.length))),
            (PARAMETER_SERVER, Holdings(round, clients)),
            (server, SumRequest(round, clients, bounds=bounds)),
            (PARAMETER_SERVER, ShareSum(round, words(setup.scheme), tags=words(tag_scheme))),
            (one_of([server, PARAMETER_SERVER], dice), one_of([Deadline(round), NextRound(round + 1)], dice)),
        ],
        dice,
    )
    return one_of([recipient] * 4 + [client, server], dice), message


def _some_clients(setup: Setup, dice: Dice) -> tuple[str, ...]:
    return tuple(client_name(index) for index in range(min(setup.clients, _CLIENTS_NAMED)) if dice.random() < 0.7)
