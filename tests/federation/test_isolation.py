"""What each party can reach."""

import gc
import inspect
import pickle
import types

import numpy as np
import pytest
import torch
from support import SCHEMES, recorded, small

import ddpsa_actors
from ddpsa_actors import Observer, RunError, load_scenario
from ddpsa_actors.actors import Cast, Client, ClientSteps, ParameterServer, Server, messages
from ddpsa_actors.federation.setup import BUILT_IN_STREAMS, SIMULATOR_LABELS
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.runtime.messages import Clock
from ddpsa_actors.runtime.streams import Streams

SEED = 918_273_645
SAMPLED = {"seed": SEED, "federation": {"clients": 6, "clients_per_round": 3}}


def reachable(root):
    """Everything that attributes, items, bound methods and array views lead to."""
    found, queue = {}, [root]
    while queue:
        each = queue.pop()
        if id(each) in found or isinstance(each, type | types.ModuleType | types.FunctionType):
            continue
        found[id(each)] = each
        queue += gc.get_referents(each)
        if isinstance(each, np.ndarray):
            queue.append(each.base)
    return list(found.values())


def floats_in(things):
    arrays = [each.detach().numpy() if isinstance(each, torch.Tensor) else each for each in things]
    return {value for each in arrays if isinstance(each, np.ndarray) for value in each.ravel().tolist()}


def secrets_in(things, records):
    return {
        "seed": any(isinstance(each, int) and each == SEED for each in things),
        "streams": any(isinstance(each, Streams) for each in things),
        "records": bool(floats_in(things) & set(records.ravel().tolist())),
        "mail": any(isinstance(each, Clock) for each in things),
    }


def test_no_attribute_of_a_party_leads_to_a_secret_as_those_of_the_simulation_do():
    x, found = torch.rand(60, 2), {}

    def look(name, *things):
        found[name] = secrets_in(reachable(things), x)

    class Steps(ClientSteps):
        def clip(self, batch):
            look("steps", self, batch, self.learner.engine)
            return super().clip(batch)

    class OwnClient(Client):
        steps = Steps

        def upload(self, update):
            look("client", self, update, update.prepared)
            super().upload(update)

    class OwnServer(Server):
        def on_request(self, request):
            look("server", self)
            super().on_request(request)

    class OwnParameterServer(ParameterServer):
        def release(self, total):
            look("parameter server", self)
            super().release(total)

    class Control(Observer):
        def started(self, simulation):
            look("simulation", simulation)

    scenario = small(
        SAMPLED | {"training.rounds": 1, "sweep": {"seed": [SEED]}, "model.kind": "mlp", "model.hidden": [2]}
    )
    cast = Cast(OwnClient, OwnServer, OwnParameterServer)
    ddpsa_actors.run(scenario, data=(x, x.sum(1)), actors=cast, observers=[Control()])
    assert all(found.pop("simulation").values())
    assert {name: any(secrets.values()) for name, secrets in found.items()} == dict.fromkeys(
        ["steps", "client", "server", "parameter server"], False
    )


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("clients", [1, 3])
def test_an_update_and_a_share_lead_to_no_other_row_of_their_batch(scheme, clients):
    run = recorded(SCHEMES[scheme] | {"federation.clients": clients, "training.rounds": 1})
    for envelope in run.messages(messages.Share | messages.PlainUpdate):
        if not isinstance(payload := envelope.message.payload, bytes):
            assert floats_in(reachable(payload)) == set(payload.tolist())
    first, *others = run.updates.values()
    known = floats_in(reachable([first, first.prepared]))
    assert set(first.exact.tolist()) <= known
    assert not any(known & {*each.exact.tolist(), *each.noisy.tolist()} for each in others)
    assert list(first.prepared.batch.clients) == [0]


def asking(role, ask):
    """A cast in which each party of that role calls `ask(self)` in round 1."""
    if role == "steps":
        steps = type(
            "Nosy", (ClientSteps,), {"clip": lambda self, batch: (ask(self), ClientSteps.clip(self, batch))[1]}
        )
        return Cast(client=type("Nosy", (Client,), {"steps": steps}))

    class Nosy(getattr(Cast, role)):
        async def receive(self, sender, message):
            if inspect.isawaitable(answer := ask(self)):
                await answer
            await super().receive(sender, message)

    return Cast(**{role: Nosy})


EVERYONES = range(6)
MODEL = messages.GlobalModel(1, np.zeros(3, np.float32), np.ones(1), 10**9)


@pytest.mark.parametrize(
    ("role", "ask", "message"),
    [
        ("server", lambda self: self.setup.streams.words("mask", [0], 1, 6), "'mask' stream, which belongs to another"),
        (
            "server",
            lambda self: self.setup.streams.generator("noise", 0, 1),
            "'noise' stream, which belongs to another",
        ),
        ("server", lambda self: self.setup.streams.chances("mask"), "'mask' stream"),
        ("server", lambda self: self.setup.streams.integer("noise/0/1"), "'noise' stream"),
        ("server", lambda self: self.setup.streams.words("own", [0, 1], 1, 6), "stream of server-1, which is another"),
        ("server", lambda self: self.setup.cohort(2), "'cohort' stream"),
        ("server", lambda self: self.setup.streams.seed, "asked for the seed"),
        ("server", lambda self: self.setup.scenario.seed, "asked for the seed"),
        ("parameter_server", lambda self: self.setup.streams.words("mask", [0], 1, 6), "'mask' stream"),
        ("parameter_server", lambda self: self.setup.streams.words("sample/0", [0], 1, 6), "'sample' stream"),
        ("parameter_server", lambda self: self.setup.streams.chances("dropout/client-0/2"), "simulator"),
        ("client", lambda self: self.setup.streams.words("noise", EVERYONES, 1, 3), "'noise' stream of client-"),
        ("client", lambda self: self.setup.streams.generator("noise", round=1), "'noise' stream of client-0"),
        ("client", lambda self: self.setup.streams.words("central-noise", [0], 1, 3), "parameter server"),
        ("client", lambda self: self.setup.cohort(1), "'cohort' stream"),
        ("steps", lambda self: [self.learner.records_of(each) for each in EVERYONES], "the records of client-"),
        ("steps", lambda self: self.setup.streams.words("mask", EVERYONES, 1, 3), "'mask' stream of client-"),
        ("steps", lambda self: self.learner.x[:], "the records of client-"),
        (
            "steps",
            lambda self: self.learner.clipped(Batch(EVERYONES, 1, MODEL.weights, None), self.plan.clipper),
            "records",
        ),
    ],
)
def test_asking_for_anothers_secret_is_an_error_that_says_so(role, ask, message):
    with pytest.raises(RunError, match=f"failed in round .*{message}"):
        ddpsa_actors.run(small(SAMPLED), actors=asking(role, ask))


def test_a_server_cannot_redraw_masks_that_a_user_draws_under_a_new_name():
    class OwnMasks(Client):
        class steps(ClientSteps):
            def share(self, encoded, scheme, batch):
                return scheme.split(
                    encoded, self.setup.streams.words("mine", batch.clients, batch.round, scheme.random_words)
                )

    class Redraws(Server):
        def on_request(self, request):
            self.setup.streams.words("mine", [0], self.round, self.scheme.random_words)

    assert ddpsa_actors.run(small(), actors=Cast(client=OwnMasks)).rounds.completed == 3
    with pytest.raises(RunError, match=r"server-0 failed .* belongs to another party \(the client\)"):
        ddpsa_actors.run(small(), actors=Cast(client=OwnMasks, server=Redraws))


def test_steps_reach_the_records_of_their_batch_and_a_party_the_public_scenario():
    x, seen = torch.rand(30, 2), {}

    class Reading(Client):
        class steps(ClientSteps):
            def clip(self, batch):
                seen.update({client: self.learner.x[10 * client : 10 * client + 10] for client in batch.clients})
                seen["toml"], seen["settings"] = self.setup.scenario.to_toml(), self.setup.scenario.settings()
                return super().clip(batch)

    scenario = small({"seed": SEED, "data.split": [1, 0, 0], "data.partition": "column"})
    ddpsa_actors.run(scenario, data=(x, x.sum(1), torch.arange(30) // 10), actors=Cast(client=Reading))
    assert torch.equal(torch.cat([seen[client] for client in range(3)]), x)
    assert f"seed = {SEED}\n\n" + seen["toml"] == scenario.to_toml()
    assert {"seed": SEED} | seen["settings"] == load_scenario(scenario, {"privacy.covers": "training-rows"}).settings()


def test_a_client_that_writes_into_its_model_changes_nobody_elses():
    class Scribbling(Client):
        async def receive(self, sender, message):
            await super().receive(sender, message)
            message.weights[:], message.bounds[:], self.setup.first_weights[:] = np.nan, np.nan, np.nan

    scenario = small({"privacy.unit": "client", "training.local_steps": 2})
    assert ddpsa_actors.run(scenario, actors=Cast(client=Scribbling)).digest == ddpsa_actors.run(scenario).digest


@pytest.mark.parametrize("scheme", ["additive", "none"])
def test_an_update_can_be_pickled_and_ordinary_purposes_are_free(scheme):
    class Pickling(Client):
        def upload(self, update):
            self.setup.streams.generator("dropout", self.index, self.round)
            super().upload(pickle.loads(pickle.dumps(update)))

    assert (
        recorded(SCHEMES[scheme], actors=Cast(client=Pickling)).result.digest == recorded(SCHEMES[scheme]).result.digest
    )


def test_every_stream_of_a_run_has_an_owner(monkeypatch):
    drawn, key = set(), Streams._key
    monkeypatch.setattr(
        Streams, "_key", lambda self, purpose: drawn.add(purpose.partition("/")[0]) or key(self, purpose)
    )
    keys = SAMPLED | {
        "network": {"loss": 0.01, "client_dropout": 0.1},
        "training.sample_rate": 0.5,
        "model.kind": "mlp",
    }
    for more in ({"defences.verify_sums": True}, {"privacy.noise": "central"}, {"privacy.noise": "servers"}):
        ddpsa_actors.run(small(keys | more | {"devices": [{"share": 0.5}]}))
    assert drawn == {*BUILT_IN_STREAMS, *SIMULATOR_LABELS, "split", "partition", "model"}
