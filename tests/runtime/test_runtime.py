import asyncio
import random
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats
from support import Recording, small

from ddpsa_actors.errors import RunError, StalledError
from ddpsa_actors.runtime import system
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.observer import Taps
from ddpsa_actors.runtime.streams import Streams, uniforms
from ddpsa_actors.simulation.assembly.network import network_for


def test_short_and_long_streams_are_the_same_keystream():
    streams = Streams(7)
    assert np.array_equal(streams.words("p", [0, 5], 3, 101), streams.words("p", [0, 5], 3, 70_001)[:, :101])


def test_a_stream_depends_on_its_whole_address_and_nothing_else():
    addresses = [(0, "p", 1, 2), (1, "p", 1, 2), (0, "q", 1, 2), (0, "p", 2, 2), (0, "p", 1, 3), (0, "p", 2, 1)]
    words = [Streams(seed).words(purpose, [actor], round, 50) for seed, purpose, actor, round in addresses]
    assert len(np.unique(words)) == 300
    assert np.array_equal(Streams(0).words("p", [9, 1], 2, 50)[1], words[0][0])


def test_uniforms_are_uniform_and_never_0_or_1():
    assert stats.kstest(uniforms(Streams(0).words("p", [0], 0, 20_000))[0], "uniform").pvalue > 0.001
    low, high = uniforms(np.array([0, 2**64 - 1], np.uint64))
    assert 0 < low < high < 1


@dataclass(frozen=True, slots=True, eq=False)
class Ping(Message):
    hops: int


def gossip(dawdle, events=6):
    """Actors that pass a message on to two others, after yielding to the event loop a random number of times."""

    class Gossip(Actor):
        heard = 0

        async def receive(self, sender, message):
            for _ in range(dawdle.randrange(4)):
                await asyncio.sleep(0)
            self.heard += 1
            if message.hops:
                self.broadcast(
                    [f"client-{(int(self.name[-1]) + self.heard + n) % 7}" for n in (1, 3)], Ping(1, message.hops - 1)
                )

    recording = Recording()
    network = network_for(small({"network.latency_ms": 30_000}), Taps([recording]))
    network.send("client-0", [("client-1", Ping(1, 5))])
    steps = iter(range(events + 1))
    asyncio.run(system.ActorSystem(network, lambda name: Gossip(name, network)).run(lambda: next(steps) == events))
    return [(each.sender, each.recipient, each.arrives_at) for each in recording.mail]


def test_the_event_loops_order_decides_nothing_and_time_is_virtual():
    transcript = gossip(random.Random(1))
    assert transcript == gossip(random.Random(2))
    assert len(transcript) == 63
    assert transcript[-1][2] == 180_000_000


def test_an_actor_keeps_its_state_when_its_idle_task_is_retired(monkeypatch):
    transcript = gossip(random.Random(1))
    monkeypatch.setattr(system, "_MAX_WAITING_TASKS", -10)
    assert gossip(random.Random(1)) == transcript


def test_an_empty_queue_is_an_error_and_not_a_hang():
    with pytest.raises(StalledError):
        gossip(random.Random(1), events=7)


HANG_SECONDS = 20  # So that a hang fails its test.


def waiting_for(thing):
    """A run in which two actors await `thing()`, and a third waits for mail."""

    class Waiting(Actor):
        async def receive(self, sender, message):
            if self.name != "client-3":
                await thing()

    network = network_for(small(), Taps([]))
    network.send("client-0", [(f"client-{n}", Message(1)) for n in (1, 2, 3)])
    return system.ActorSystem(network, lambda name: Waiting(name, network)).run(lambda: False)


def test_an_actor_whose_own_await_is_cancelled_fails_the_run():
    async def cancelled():
        raise asyncio.CancelledError

    with pytest.raises(RunError, match="client-1 failed in round 1: CancelledError"):
        asyncio.run(asyncio.wait_for(waiting_for(cancelled), HANG_SECONDS))


def test_a_cancelled_run_leaves_no_task_behind():
    async def tasks_left():
        begun = asyncio.Barrier(3)

        async def for_ever():
            await begun.wait()
            await asyncio.Event().wait()

        run = asyncio.create_task(waiting_for(for_ever))
        await begun.wait()
        before = len(asyncio.all_tasks())
        run.cancel()
        await asyncio.wait([run], timeout=HANG_SECONDS)
        with pytest.raises(asyncio.CancelledError):
            run.result()
        return before, len(asyncio.all_tasks())

    assert asyncio.run(tasks_left()) == (5, 1)


def test_the_network_follows_its_model():
    settings = {"jitter_ms": 100, "loss": 0.2, "duplicate": 0.1, "latency_ms": 20, "bandwidth_mbps": 0.128}
    network = network_for(small({"network": settings}), Taps([]))
    for round in range(1, 5001):
        network.send("client-0", [("server-0", Message(round))])
    arrivals = [each for due in network.clock.in_flight.values() for each in due]
    arrived = len({each.message.round for each in arrivals})
    assert stats.binomtest(arrived, 5000, 0.8).pvalue > 0.001
    assert stats.binomtest(len(arrivals) - arrived, arrived, 0.1).pvalue > 0.001
    # A 16-byte message takes 1 ms at 128 kbit/s.
    assert stats.kstest([each.arrives_at / 1000 for each in arrivals], stats.uniform(21, 100).cdf).pvalue > 0.001
