"""Work is shared by what a request holds, and paid for when it is handed out."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from support import recorded, small

import ddpsa_actors
from ddpsa_actors.actors import Cast, Client, ParameterServer, messages
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.simulation.preparation import prepare_learning
from ddpsa_actors.simulation.simulation import Simulation


@pytest.mark.parametrize(("models", "batches_a_round"), [(1, 1), (2, 2)])
def test_equal_models_in_separate_messages_are_computed_once(monkeypatch, models, batches_a_round):
    class OneEach(ParameterServer):
        def send(self, recipient, message):
            if isinstance(message, messages.GlobalModel):
                message = replace(message, weights=message.weights + int(recipient[-1]) % models)
            super().send(recipient, message)

    batches, clipped = [], Learner.clipped
    monkeypatch.setattr(Learner, "clipped", lambda self, *arguments: batches.append(1) or clipped(self, *arguments))
    run = recorded({"federation.clients": 6}, actors=Cast(parameter_server=OneEach))
    assert len(batches) == 3 * batches_a_round
    for envelope in run.messages(messages.GlobalModel):
        update = run.updates[envelope.recipient, envelope.message.round]
        assert np.array_equal(update.prepared.batch.weights, envelope.message.weights)


@pytest.mark.parametrize("change", [{"weights": np.full(3, 7.0)}, {"bounds": np.full(1, 0.01)}, {"round": 2}])
def test_messages_that_share_some_of_their_arrays_are_not_taken_for_one_broadcast(change):
    def last_update(*models):
        scenario = small({"clipping.method": "static"})
        executor = Simulation(scenario, prepare_learning(scenario, Supplied())).parties.executor
        return [executor.update_for(client, model) for client, model in models][-1].noisy

    first = messages.GlobalModel(1, np.zeros(3), np.ones(1), due=1)
    second = replace(first, **change)
    assert np.array_equal(last_update((0, first), (1, second)), last_update((1, second)))
    assert not np.array_equal(last_update((1, first)), last_update((1, second)))


def test_weights_that_are_changed_in_place_are_not_mistaken_for_the_old():
    class InPlace(ParameterServer):
        def release(self, total):
            held = self.weights
            super().release(total)
            held[:] = self.weights
            self.weights = held

    scenario = small({"model.kind": "mlp", "data.split": [1, 0, 0], "training.optimizer": "sgd"})
    assert ddpsa_actors.run(scenario, actors=Cast(parameter_server=InPlace)).digest == ddpsa_actors.run(scenario).digest


def test_a_client_pays_for_its_updates_and_not_for_its_traffic():
    @dataclass(frozen=True, slots=True, eq=False)
    class Hello(messages.Message):
        pass

    class Odd(Client):
        async def receive(self, sender, message):
            self.broadcast(self.setup.servers, Hello(message.round + 100))
            if self.index != 0 or message.round == 1:
                await super().receive(sender, message)

        def upload(self, update):
            if self.index == 1:
                self.report(update.noisy)  # It leaves by a way that no meter sees.
            else:
                super().upload(update)

    ddpsa_actors.run(small({"federation.clients": 4}), actors=Cast(client=Odd), out="run")
    accounts = json.loads(Path("run/ledger.json").read_text())
    assert [each["rounds"] for each in accounts.values()] == [1, 3, 3, 3]
