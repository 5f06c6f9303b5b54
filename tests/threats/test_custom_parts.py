"""The audit and the probe on a user's own parts: no sound one is condemned, and no flawed one is cleared."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from support import GAUSSIAN, small

import ddpsa_actors
from ddpsa_actors.actors import Cast, Client, ClientSteps, ParameterServer, Server, messages
from ddpsa_actors.mechanisms import PureMechanism
from ddpsa_actors.threats import audit, probe

UNSHARED = {"sharing.scheme": "none"}
CENTRAL = GAUSSIAN | {"privacy.noise": "central"}
SERVERS = ["server-0", "server-1", "server-2"]
CLIENTS = ["client-0", "client-1", "client-2"]


@dataclass(frozen=True, eq=False)
class Parcel(messages.Message):
    content: object


@dataclass(frozen=True, eq=False)
class UpdateWithMore(messages.PlainUpdate):
    more: object = None


class Momentum(ParameterServer):
    remembers, velocity = ("velocity",), 0.0

    def release(self, total):
        self.velocity = 0.9 * self.velocity + total
        super().release(self.velocity)


class TakesSigns(ParameterServer):
    def release(self, total):
        super().release(np.sign(total))


class Smooths(Client):
    remembers, last = ("last",), 0.0

    def upload(self, update):
        self.last = self.last + update.noisy
        self.send("parameter-server", messages.PlainUpdate(self.round, self.last))


class SendsParcels(Client):
    def upload(self, update):
        self.send("parameter-server", Parcel(self.round, update.noisy))


class ReadsParcels(ParameterServer):
    async def receive(self, sender, message):
        is_parcel = isinstance(message, Parcel)
        await super().receive(sender, messages.PlainUpdate(message.round, message.content) if is_parcel else message)


class Unchanged(Client):
    pass


def mechanism(sample, order=1):
    def draw(self, request):
        return request.sampled(lambda generator: sample(generator, request.length))

    return type("Own", (PureMechanism,), {"draw": draw, "order": order})


def on_a_sphere(scale):
    def sample(generator, length):
        direction = generator.normal(size=length)
        return scale * generator.gamma(length) * direction / np.linalg.norm(direction)

    return sample


def client_drawing(sample):
    class Draws(Client):
        class steps(ClientSteps):
            def noise(self, bounds, batch):
                generators = (self.setup.streams.generator("noise", each, batch.round) for each in batch.clients)
                return np.array([sample(each, self.plan.length) for each in generators]) * bounds

    return Cast(client=Draws)


def also_sending(content, recipient="parameter-server"):
    class Tells(Client):
        def upload(self, update):
            super().upload(update)
            self.send(recipient, Parcel(self.round, content(update)))

    return Cast(client=Tells)


def sending(change):
    class Changes(Client):
        def upload(self, update):
            self.send("parameter-server", change(self.round, update))

    return Cast(client=Changes)


class ReleasesReversedWithoutNoise(ParameterServer):
    def release(self, total):
        noise = self.plan.with_central_noise(0 * total, self.bounds, self.setup.streams, self.round)
        super().release(total[::-1] - noise)


class SendsTheLastServerEverything(Client):
    def upload(self, update):
        super().upload(update)
        for share in update.shares[:2]:
            self.send("server-2", messages.Share(self.round, share))


class MasksInPublic(Client):
    class steps(ClientSteps):
        def share(self, encoded, scheme, batch):
            generators = (self.setup.streams.generator(f"for {each}", round=batch.round) for each in batch.clients)
            masks = [each.integers(2**64, size=scheme.random_words, dtype=np.uint64) for each in generators]
            return scheme.split(encoded, np.array(masks))


class SumsOneClient(Server):
    def on_request(self, request):
        self.shares = {name: each * np.uint64(name == "client-0") for name, each in self.shares.items()}
        super().on_request(request)


SOUND = {
    "unchanged": ({}, {"actors": Cast(client=Unchanged)}, "consistent"),
    "momentum on the sum": (GAUSSIAN, {"actors": Cast(parameter_server=Momentum)}, "consistent"),
    "signs of the sum": (GAUSSIAN, {"actors": Cast(parameter_server=TakesSigns)}, None),
    "a running sum at the client": (UNSHARED, {"actors": Cast(client=Smooths)}, None),
    "another route": (UNSHARED, {"actors": Cast(client=SendsParcels, parameter_server=ReadsParcels)}, "inconclusive"),
    "logistic noise": ({}, {"mechanism": mechanism(lambda g, n: g.logistic(size=n))}, "consistent"),
    "heavy tails": ({}, {"mechanism": mechanism(lambda g, n: 2 * g.standard_cauchy(n))}, "consistent"),
    "noise on a sphere": ({}, {"mechanism": mechanism(on_a_sphere(1), 2)}, "consistent"),
    "a client's own Laplace noise": ({}, {"actors": client_drawing(lambda g, n: g.laplace(size=n))}, "consistent"),
    "a client's own noise on a sphere": ({}, {"actors": client_drawing(on_a_sphere(1))}, "inconclusive"),
}
FLAWED = {
    "uniform noise": ({}, {"mechanism": mechanism(lambda g, n: g.uniform(-3, 3, n))}, "violated"),
    "clamped noise": ({}, {"mechanism": mechanism(lambda g, n: np.clip(g.laplace(size=n), -2, 2))}, "violated"),
    "noise clamped far out": ({}, {"mechanism": mechanism(lambda g, n: np.clip(g.laplace(size=n), -9, 9))}, None),
    "rounded noise": ({}, {"mechanism": mechanism(lambda g, n: g.laplace(size=n).round())}, None),
    "light tails": ({}, {"mechanism": mechanism(lambda g, n: g.normal(size=n))}, "violated"),
    "too small a sphere": ({}, {"mechanism": mechanism(on_a_sphere(0.2), 2)}, "violated"),
    "no noise in the last place": (
        {},
        {"mechanism": mechanism(lambda g, n: np.append(g.laplace(size=n - 1), 0))},
        "violated",
    ),
    "a client's own small sphere": ({}, {"actors": client_drawing(on_a_sphere(0.2))}, None),
    "the exact update beside it": ({}, {"actors": also_sending(lambda u: u.exact)}, "violated"),
    "the exact update as text": ({}, {"actors": also_sending(lambda u: json.dumps(u.exact.tolist()))}, "inconclusive"),
    "the exact update to the first server": (
        {"privacy.noise": "distributed"},
        {"actors": also_sending(lambda u: u.exact, "server-0")},
        "inconclusive",
    ),
    "the negated exact update": (
        UNSHARED,
        {"actors": sending(lambda round, u: messages.PlainUpdate(round, -u.exact))},
        "violated",
    ),
    "a reversed sum without noise": (CENTRAL, {"actors": Cast(parameter_server=ReleasesReversedWithoutNoise)}, None),
}


def verdicts_of(report):
    findings = report.worst_case, report.own_data, report.first_rounds and report.first_rounds.finding
    assert all(bool(each.reason) == (each.verdict == "inconclusive") for each in findings if each)
    return [each.verdict for each in findings if each]


def audited(keys, parts, whole_run=False):
    return audit(small(keys | {"training.rounds": 4 if whole_run else 20}), 6000, whole_run=whole_run, **parts)


@pytest.mark.long
@pytest.mark.parametrize("whole_run", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", SOUND)
def test_no_sound_part_is_called_violated(name, whole_run):
    keys, parts, expected = SOUND[name]
    verdicts = verdicts_of(audited(keys, parts, whole_run))
    assert "violated" not in verdicts
    assert expected in (None, verdicts[0])


@pytest.mark.long
@pytest.mark.parametrize("name", FLAWED)
def test_no_flawed_part_is_called_consistent(name):
    keys, parts, expected = FLAWED[name]
    worst_case, _ = verdicts_of(audited(keys, parts))
    assert worst_case != "consistent"
    assert expected in (None, worst_case)


@pytest.mark.long
@pytest.mark.parametrize("name", FLAWED)
def test_nor_is_it_over_the_whole_run(name):
    report = audited(*FLAWED[name][:2], whole_run=True)
    assert report.violated or "consistent" not in verdicts_of(report)


@pytest.mark.long
def test_the_audit_says_so_if_a_class_reads_records_where_it_cannot_take_one_away():
    class Peeks(Client):
        class steps(ClientSteps):
            def noise(self, bounds, batch):
                return super().noise(bounds, batch) + (self.learner.y[:1].sum().item() if 0 in batch.clients else 0)

    found = audited({}, {"actors": Cast(client=Peeks)}).worst_case
    assert found.verdict == "inconclusive"
    assert "outside `clip`" in found.reason


EXPOSING = {
    "a kind of its own": (UNSHARED, SOUND["another route"][1]["actors"], ["parameter-server"], "updates", ["Parcel"]),
    "as text": ({}, also_sending(lambda u: str(u.noisy)), ["parameter-server"], "unknown", ["Parcel"]),
    "to a server": ({}, also_sending(lambda u: {"all": u.noisy}, "server-1"), ["server-1"], "updates", ["Parcel"]),
    "negated": (
        UNSHARED,
        sending(lambda round, u: messages.PlainUpdate(round, -u.noisy)),
        ["parameter-server"],
        "unknown",
        ["PlainUpdate"],
    ),
    "in a further field": (
        UNSHARED,
        sending(lambda round, u: UpdateWithMore(round, u.noisy, more=u.exact.tobytes())),
        ["parameter-server"],
        "updates",
        ["UpdateWithMore"],
    ),
    "all shares to one server": ({}, Cast(client=SendsTheLastServerEverything), ["server-2"], "unknown", ["Share"]),
    "public masks": ({}, Cast(client=MasksInPublic), ["server-2"], "unknown", ["Share"]),
    "sums of one client": ({}, Cast(server=SumsOneClient), ["parameter-server"], "unknown", ["ShareSum"]),
}


@pytest.mark.parametrize("name", EXPOSING)
def test_the_probe_hides_no_exposed_client(name):
    keys, actors, members, learns, unread = EXPOSING[name]
    (verdict,) = probe(small(keys), [members], actors=actors).coalitions
    assert (verdict.learns, verdict.unread, verdict.epsilon, verdict.game) == (learns, unread, None, None)
    assert verdict.exposed_clients == (CLIENTS if learns == "updates" else [])


@pytest.mark.parametrize("actors", [Cast(), Cast(client=Unchanged), Cast(parameter_server=Momentum)])
def test_parts_that_keep_to_the_protocols_messages_keep_definite_verdicts(actors):
    verdicts = probe(small(), [SERVERS[:2], ["parameter-server"], SERVERS], actors=actors).coalitions
    assert [(each.learns, each.unread) for each in verdicts] == [("nothing", []), ("aggregate", []), ("updates", [])]


def test_an_unknown_verdict_is_shown_with_its_reason(ddpsa):
    keys = "--set=actors.client=" + __file__ + ":SendsTheLastServerEverything"
    finished = ddpsa("probe", "paper-static", keys, "--all", "--out=found")
    assert "unknown (cannot read Share)" in " ".join(finished.out.split())
    assert "cannot read Share" in ddpsa_actors.studies.report("found").read_text("utf-8")


@pytest.mark.parametrize(
    ("message", "size"),
    [
        (Parcel(1, np.zeros(5)), 40),
        (Parcel(1, {"a": [torch.zeros(2, 3), b"xyz"], "b": Parcel(1, [0.5, 1.5])}), 24 + 3 + 16),
        (Parcel(1, torch.zeros(4, dtype=torch.bfloat16)), 8),
        (UpdateWithMore(1, np.zeros(3), more=np.zeros(2, np.float32)), 32),
    ],
)
def test_arrays_in_any_message_count_as_bytes(message, size):
    assert message.payload_bytes == replace(message, round=2).payload_bytes == size


def test_another_route_costs_the_traffic_of_the_usual_one():
    usual, other = (ddpsa_actors.run(small(UNSHARED), **each) for each in ({}, SOUND["another route"][1]))
    assert (other.traffic, other.digest) == (usual.traffic, usual.digest)
