"""Scaling, shown by counting objects and calls. `make bench` shows the same in bytes and seconds."""

import gc
import sys
import weakref

import pytest
from support import small

import ddpsa_actors
from ddpsa_actors import Observer


class Census(Observer):
    def __init__(self, *rounds):
        self.blocks = dict.fromkeys(rounds)

    def round_ended(self, record):
        if record["round"] in self.blocks:
            gc.collect()  # It empties Python's free lists too.
            self.blocks[record["round"]] = sys.getallocatedblocks()


class Hoarder(Observer):
    def __init__(self):
        self.kept = []

    def round_ended(self, record):
        self.kept.append(record["train_loss"])


def objects_gained_per_round(keys, *observers):
    last = keys["training.rounds"]
    census = Census(last // 2, last)
    ddpsa_actors.run(small(keys), out="run", overwrite=True, observers=[*observers, census])
    return (census.blocks[last] - census.blocks[last // 2]) / (last // 2)


@pytest.mark.long
def test_memory_is_level_after_warm_up():
    stormy = {"network": {"loss": 0.01, "duplicate": 0.1, "client_dropout": 0.05}}
    keys = stormy | {"training.rounds": 2000, "data.split": [1, 0, 0]}
    assert objects_gained_per_round(keys) < 0.5 < objects_gained_per_round(keys | {"training.rounds": 200}, Hoarder())


@pytest.mark.parametrize("keys", [{}, {"model.kind": "mlp", "observe.invariants": True}])
def test_a_finished_run_frees_its_data_without_the_collector(keys):
    class Watcher(Observer):
        def started(self, simulation):
            self.data = weakref.ref(simulation.learning.problem.dataset)

    watcher, thresholds = Watcher(), gc.get_threshold()
    gc.disable()
    try:
        result = ddpsa_actors.run(small(keys), observers=[watcher])
    finally:
        gc.enable()
    assert (result.rounds.completed, watcher.data(), gc.get_threshold()) == (3, None, thresholds)


class CallCounter(Observer):
    """Counts every call, of Python and of C, from the end of round 10 to that of round 30."""

    calls = 0

    def round_ended(self, record):
        sys.setprofile(self.count if 10 <= record["round"] < 30 else None)

    def count(self, frame, event, argument):
        self.calls += event in ("call", "c_call")


def calls_with(clients, *observers):
    counter = CallCounter()
    keys = {"federation": {"clients": clients, "clients_per_round": 10}, "data.samples": 4 * clients}
    ddpsa_actors.run(small(keys | {"training.rounds": 30}), observers=[*observers, counter])
    return counter.calls


def test_idle_clients_cost_nothing():
    class RollCall(Observer):
        def started(self, simulation):
            self.clients = simulation.setup.clients

        def round_ended(self, record):
            for client in range(self.clients):
                abs(client)

    assert calls_with(10_000) < 1.3 * calls_with(100) < calls_with(10_000, RollCall())


def test_a_hundred_thousand_clients_run():
    keys = {"federation": {"clients": 100_000, "clients_per_round": 1000}, "data.samples": 200_000}
    result = ddpsa_actors.run(small(keys), out="run")
    cohorts = [frozenset(record["included"]) for record in result.history]
    assert [len(cohort) for cohort in set(cohorts)] == [1000] * 3
    assert result.traffic.messages == 3 * (1000 * 4 + 3 * 4)
    assert ddpsa_actors.resume("run").summary == result.summary
