import asyncio
import random
from dataclasses import dataclass

import anyio
import pytest
from support import Recording, small

from ddpsa_actors.errors import RunError, StalledError
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.observer import Hooks
from ddpsa_actors.runtime.system import ActorSystem
from ddpsa_actors.simulation.assembly.network import network_for


@dataclass(frozen=True, slots=True, eq=False)
class Ping(Message):
    hops: int


class OpenGate:
    def sendable(self, outboxes):
        return outboxes

    def clears(self, mailbox):
        return False

    def objection_to(self, envelope):
        return None


def system_of(kind, network):
    return ActorSystem(network, lambda name: kind(name, network.port), OpenGate())


def gossip(dawdle, events=6, backend="asyncio"):
    """Actors that pass a message on to two others, after yielding to the event loop a random number of times."""

    class Gossip(Actor):
        heard = 0

        async def receive(self, sender, message):
            for _ in range(dawdle.randrange(4)):
                await anyio.sleep(0)
            self.heard += 1
            if message.hops:
                self.broadcast(
                    [f"client-{(int(self.name[-1]) + self.heard + n) % 7}" for n in (1, 3)], Ping(1, message.hops - 1)
                )

    recording = Recording()
    network = network_for(small({"network.latency_ms": 30_000}), Hooks([recording]))
    network.send_all([("client-0", [("client-1", Ping(1, 5))])])
    steps = iter(range(events + 1))
    anyio.run(system_of(Gossip, network).run, lambda: next(steps) == events, backend=backend)
    return [(each.sender, each.recipient, each.arrives_at) for each in recording.mail]


def test_the_event_loops_order_decides_nothing_and_time_is_virtual():
    transcript = gossip(random.Random(1))
    assert transcript == gossip(random.Random(2)) == gossip(random.Random(3), backend="trio")
    assert len(transcript) == 63
    assert transcript[-1][2] == 180_000_000


def test_an_empty_queue_is_an_error_and_not_a_hang():
    with pytest.raises(StalledError):
        gossip(random.Random(1), events=7)


HANG_SECONDS = 20  # So that a hang fails its test.


def waiting_for(thing):
    """A run in which two actors await `thing()`, and a third does not."""

    class Waiting(Actor):
        async def receive(self, sender, message):
            if self.name != "client-3":
                await thing()

    network = network_for(small(), Hooks([]))
    network.send_all([("client-0", [(f"client-{n}", Message(1)) for n in (1, 2, 3)])])
    return system_of(Waiting, network).run(lambda: False)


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

    before, after = asyncio.run(tasks_left())
    assert before > after == 1


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_actors_that_wait_do_so_side_by_side_and_can_be_cancelled(backend):
    async def run_until_both_wait():
        waiting = []

        async def wait():
            waiting.append(True)
            if len(waiting) == 2:
                scope.cancel()
            await anyio.sleep_forever()

        with anyio.fail_after(HANG_SECONDS), anyio.CancelScope() as scope:
            await waiting_for(wait)
        return scope.cancelled_caught, len(waiting)

    assert anyio.run(run_until_both_wait, backend=backend) == (True, 2)


def test_actors_that_never_wait_cost_no_task_each():
    class Counting(Actor):
        async def receive(self, sender, message):
            tasks.append(len(anyio.get_running_tasks()))

    tasks, network = [], network_for(small(), Hooks([]))
    network.send_all([("server-0", [(f"client-{n}", Message(1)) for n in range(200)])])
    anyio.run(system_of(Counting, network).run, lambda: bool(tasks))
    assert len(tasks) == 200
    assert max(tasks) <= 3
