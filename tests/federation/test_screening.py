"""Messages that are wrong in each way, against the same party's silence."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import SCHEMES, crash, delay, interrupt, small

import ddpsa_actors
from ddpsa_actors.actors import Cast, Client, ParameterServer, Server, messages
from ddpsa_actors.runtime.logs import LOGGER
from ddpsa_actors.testing import InvariantViolation, assert_invariants
from ddpsa_actors.threats import probe

PS = "parameter-server"
SERVERS = ["server-0", "server-1", "server-2"]
JITTERY = {"federation.clients": 4, "training.rounds": 4, "network.jitter_ms": 100}


@dataclass(frozen=True, slots=True, eq=False)
class Ping(messages.Message):
    pass


@dataclass(frozen=True, slots=True, eq=False)
class TaggedShare(messages.Share):
    tag: int = 0


def sends_instead(make):
    """In round 2, client-1 sends what `make(round, share)` gives in place of each share."""

    class Faulty(Client):
        def upload(self, update):
            if (self.index, self.round) != (1, 2):
                return super().upload(update)
            kind = messages.Share if self.setup.servers else messages.PlainUpdate
            for recipient, payload in zip(self.setup.servers or [PS], update.shares or [update.noisy], strict=True):
                if make:
                    self.send(recipient, make(kind, self.round, payload))
            return None

    return Cast(client=Faulty)


def array_of(payload):
    return np.frombuffer(payload, np.uint64) if isinstance(payload, bytes) else payload


BAD = {
    "far round": lambda kind, round, payload: kind(10**6, payload),
    "next round": lambda kind, round, payload: kind(round + 1, payload),
    "negative round": lambda kind, round, payload: kind(-1, payload),
    "round as text": lambda kind, round, payload: kind(str(round), payload),
    "no round": lambda kind, round, payload: kind(None, payload),
    "short": lambda kind, round, payload: kind(round, payload[: len(payload) // 2]),
    "long": lambda kind, round, payload: kind(round, np.tile(array_of(payload), 2)),
    "two axes": lambda kind, round, payload: kind(round, array_of(payload)[None]),
    "signed": lambda kind, round, payload: kind(round, np.zeros(3, np.int64)),
    "not finite": lambda kind, round, payload: kind(round, np.full(3, np.nan)),
    "objects": lambda kind, round, payload: kind(round, np.array([None] * 3)),
    "a list": lambda kind, round, payload: kind(round, [1, 2, 3]),
    "a tensor": lambda kind, round, payload: kind(round, torch.zeros(3)),
    "nothing": lambda kind, round, payload: kind(round, None),
    "no message": lambda kind, round, payload: payload,
    "a deadline": lambda kind, round, payload: messages.Deadline(round),
    "a new round": lambda kind, round, payload: messages.NextRound(round + 1),
    "an opening": lambda kind, round, payload: messages.Opening(round, ("client-1",), 0),
    "a request": lambda kind, round, payload: messages.SumRequest(round, ("client-0", "client-2")),
    "holdings": lambda kind, round, payload: messages.Holdings(round, None),
    "own kind, far round": lambda kind, round, payload: Ping(10**6),
    "derived kind, far round": lambda kind, round, payload: TaggedShare(10**6, payload),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("flaw", BAD)
def test_a_bad_message_is_counted_and_costs_what_silence_costs(scheme, flaw):
    scenario = small(
        JITTERY | SCHEMES[scheme] | {"faults": [crash("server-2" if scheme == "shamir" else "client-3", [2], 1)]}
    )
    silent, bad = (ddpsa_actors.run(scenario, actors=sends_instead(make)) for make in (None, BAD[flaw]))
    assert "client-1" in bad.history[1]["left_out"]
    assert bad.rounds.completed == 4
    assert (bad.digest, bad.privacy, bad.timing.virtual_seconds) == (
        silent.digest,
        silent.privacy,
        silent.timing.virtual_seconds,
    )
    assert sum(bad.traffic.ignored.values()) > sum(silent.traffic.ignored.values())


@pytest.mark.parametrize("flaw", BAD)
def test_the_judges_the_probe_and_a_checkpoint_bear_a_bad_message(flaw):
    keys = {"faults": [delay("client-1", [2], 1100)], "probe.trials": 20, "probe.attacks": ["isolation"]}
    cast, late = sends_instead(BAD[flaw]), small(keys | {"training.rounds": 6})
    with pytest.raises(InvariantViolation, match="'recovers' is broken in round 2"):  # As its silence would be.
        assert_invariants(small(), actors=cast)
    assert "client-0" in probe(late, [[*SERVERS, PS]], actors=cast).coalitions[0].exposed_clients
    interrupt(late, 2, actors=cast, trace=True)
    assert ddpsa_actors.resume("run", actors=cast).digest == ddpsa_actors.run(late, actors=cast).digest


def test_servers_that_ignore_misnumbered_shares_can_still_open_them():
    scenario, cast = small({"probe.trials": 20}), sends_instead(BAD["far round"])
    assert probe(scenario, [SERVERS], actors=cast).coalitions[0].updates_reconstructed == 9


@pytest.mark.parametrize("recipient", ["server-3", "client-99", "server-01", "nobody", None, []])
def test_a_message_to_no_one_is_counted(recipient):
    class Lost(Client):
        def upload(self, update):
            self.send(recipient, messages.Share(self.round, update.shares[0]))
            super().upload(update)

    result = ddpsa_actors.run(small(), actors=Cast(client=Lost))
    assert (result.digest, result.traffic.ignored) == (ddpsa_actors.run(small()).digest, {"unexpected": 9})


@pytest.mark.parametrize("opening_delay", [0, 500])
def test_a_client_that_was_not_invited_displaces_nobody(opening_delay):
    class Pushy(Client):
        async def receive(self, sender, message):
            if isinstance(message, Ping):
                self.broadcast(SERVERS, messages.Share(message.round, np.zeros(3, np.uint64)))
            else:
                await super().receive(sender, message)

    class Careless(ParameterServer):
        def open_round(self, round):
            super().open_round(round)
            self.broadcast(sorted({f"client-{n}" for n in range(5)} - set(self.cohort)), Ping(round))

    keys = {"federation": {"clients": 5, "clients_per_round": 3}}
    scenario = small(
        keys | {"faults": [delay(PS, [1, 2, 3], opening_delay, peers=SERVERS), delay("client-0", [1, 2, 3], 700)]}
    )
    result = ddpsa_actors.run(scenario, actors=Cast(client=Pushy, parameter_server=Careless))
    assert result.digest == ddpsa_actors.run(scenario).digest
    assert result.traffic.ignored["unexpected"] >= 3 * 3  # Each round has an outsider that is not delayed.


@pytest.mark.parametrize(
    "spoil",
    [
        lambda sent: replace(sent, clients=("client-x", 3)) if isinstance(sent, messages.Holdings) else sent,
        lambda sent: replace(sent, clients=("client-9",)) if isinstance(sent, messages.Holdings) else sent,
        lambda sent: replace(sent, payload=sent.payload[:1]) if isinstance(sent, messages.ShareSum) else sent,
        lambda sent: messages.NextRound(50),
    ],
)
def test_shamir_rides_out_a_server_that_talks_nonsense(spoil):
    class Confused(Server):
        def send(self, recipient, message):
            super().send(recipient, spoil(message) if self.name == "server-0" else message)

    result = ddpsa_actors.run(small(SCHEMES["shamir"]), actors=Cast(server=Confused))
    assert result.digest == ddpsa_actors.run(small(SCHEMES["shamir"])).digest
    assert sum(result.traffic.ignored.values()) >= 3


@pytest.mark.parametrize(
    "change", [{"weights": np.zeros(2)}, {"bounds": None}, {"due": None}, {"due": np.nan}, {"round": 7}]
)
def test_a_client_neither_answers_nor_pays_for_a_malformed_model(change):
    class Sloppy(ParameterServer):
        def send(self, recipient, message):
            super().send(recipient, replace(message, **change) if recipient == "client-0" else message)

    result = ddpsa_actors.run(small(), actors=Cast(parameter_server=Sloppy), out="run")
    assert (result.rounds.with_clients_left_out, result.traffic.ignored) == (3, {"malformed": 3})
    assert list(json.loads(Path("run/ledger.json").read_text())) == ["client-1", "client-2"]


@pytest.mark.parametrize(
    "make", [BAD["derived kind, far round"], lambda kind, round, share: TaggedShare(round, share[:1])]
)
def test_a_derived_kind_is_checked_for_a_server_class_that_has_the_stock_receive(make):
    cast = replace(sends_instead(make), server=type("Mine", (Server,), {}))
    assert ddpsa_actors.run(small(), actors=cast).digest == ddpsa_actors.run(small(), actors=sends_instead(None)).digest


def test_own_kinds_and_own_alarms_reach_receive():
    heard = Counter()

    class Chatty(Client):
        def upload(self, update):
            super().upload(update)
            self.send("server-0", Ping(10**6))
            self.send("server-0", TaggedShare(self.round, np.zeros(1), tag=7))
            self.set_alarm(self.now + 1, messages.Deadline(0))

        async def receive(self, sender, message):
            if isinstance(message, messages.Deadline):
                heard["alarm"] += 1
            else:
                await super().receive(sender, message)

    class Listening(Server):
        async def receive(self, sender, message):
            if isinstance(message, Ping | TaggedShare):
                heard[type(message).__name__] += 1
            else:
                await super().receive(sender, message)

    result = ddpsa_actors.run(small(), actors=Cast(client=Chatty, server=Listening))
    assert heard == {"alarm": 9, "Ping": 9, "TaggedShare": 9}
    assert (result.traffic.ignored, result.privacy.rounds_charged) == ({}, 3)


@pytest.mark.parametrize("opening_delay", [0, 500])
def test_a_server_that_was_down_for_many_rounds_rejoins(opening_delay):
    faults = [crash("server-1", list(range(2, 60))), delay(PS, [60], opening_delay, peers=["server-1"])]
    result = ddpsa_actors.run(small({"training.rounds": 61, "faults": faults, "observe.invariants": True}))
    assert [record["round"] for record in result.history if len(record["included"]) == 3] == [1, 60, 61]


def test_the_first_bad_message_is_logged_with_its_cause(caplog):
    with caplog.at_level("WARNING", "ddpsa_actors"):
        LOGGER.addHandler(caplog.handler)
        try:
            ddpsa_actors.run(small(), actors=sends_instead(BAD["short"]))
        finally:
            LOGGER.removeHandler(caplog.handler)
    assert {(each.msg["sender"], each.msg["recipient"]) for each in caplog.records} <= {("client-1", "server-0")}
    assert "wrong type or shape" in caplog.records[0].msg["cause"]
