"""Hands each actor its mail, instant by instant, and moves the clock whenever all of them are idle.

An actor has a task only while it handles mail, and one task serves actor after actor until one of them really waits.
Another task then takes over the rest. So actors run side by side, and a client costs no task of its own.
"""

import gc
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import anyio.lowlevel
from anyio.abc import TaskGroup

from ddpsa_actors.errors import InvariantViolation, RunError, WorkerError, describe
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.runtime.process_state import Turn

Outbox = list[tuple[str, Message]]

_COLLECTIONS_PER_FULL_ONE = 200


class Gate(Protocol):
    """Stands between the actors and the network."""

    def sendable(self, sender: str, outbox: Outbox) -> Outbox:
        """What the network can carry."""

    def admits(self, envelope: Envelope) -> bool: ...


class ActorSystem:
    def __init__(self, network: Network, create: Callable[[str], Actor], gate: Gate) -> None:
        self.network = network
        self.actors: dict[str, Actor] = {}
        self._create, self._gate = create, gate
        self._turn: Turn | None = None
        self._mailboxes: deque[tuple[str, list[Envelope]]] = deque()
        self._failures: dict[str, BaseException] = {}
        self._busy = 0
        self._has_relief = False
        self._all_idle: anyio.Event | None = None

    def actor(self, name: str) -> Actor:
        """Actors are created on first use, so clients that are never sampled cost nothing."""
        if name not in self.actors:
            self.actors[name] = self._create(name)
        return self.actors[name]

    async def run(self, is_finished: Callable[[], bool], new_turn: Callable[[], Turn] | None = None) -> None:
        """`is_finished` is asked whenever every actor is idle. `new_turn` is for actors that may use torch."""
        failures: list[BaseException] = []

        async def drive(tasks: TaskGroup) -> None:
            try:
                while not is_finished():
                    self._turn = new_turn() if new_turn else None
                    await self._deliver(self.network.next_mail(), tasks)
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                failures.append(error)  # Raised outside the task group, which would wrap it in an exception group.
                tasks.cancel_scope.cancel()

        with _rare_full_collections():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(drive, tasks)
        if failures:
            raise failures.pop()

    async def _deliver(self, mail: dict[str, list[Envelope]], tasks: TaskGroup) -> None:
        if self.network.clock.rang_alarms:  # As at the start of each round.
            await anyio.lowlevel.checkpoint()
        self._mailboxes.extend(mail.items())
        await self._serve_in_turn(tasks)
        if self._busy:
            self._all_idle = anyio.Event()
            await self._all_idle.wait()
        # Outboxes are emptied in the order of the mail, so the event loop's order decides nothing.
        for name in mail:
            if name in self._failures:
                raise self._failures.pop(name)
            if outbox := self.actors[name].outbox:
                self.network.send(name, self._gate.sendable(name, outbox))
                outbox.clear()

    def _serve_in_turn(self, tasks: TaskGroup) -> Awaitable[None]:
        return self._turn.around(self._serve(tasks)) if self._turn else self._serve(tasks)

    async def _serve(self, tasks: TaskGroup) -> None:
        while self._mailboxes:
            name, envelopes = self._mailboxes.popleft()
            if self._mailboxes and not self._has_relief:
                self._has_relief = True
                tasks.start_soon(self._relieve, tasks)
            self._busy += 1
            await self._handle(name, envelopes)
            self._busy -= 1
        if self._all_idle and not self._busy:
            self._all_idle.set()

    async def _relieve(self, tasks: TaskGroup) -> None:
        """It gets to run only once the serving task waits."""
        self._has_relief = False
        if self._mailboxes:
            await self._serve_in_turn(tasks)

    async def _handle(self, name: str, envelopes: list[Envelope]) -> None:
        try:
            envelope = envelopes[0]
            actor = self.actor(name)
            for envelope in envelopes:
                if self._gate.admits(envelope):
                    await actor.receive(envelope.sender, envelope.message)
        except (InvariantViolation, WorkerError, KeyboardInterrupt, SystemExit) as error:  # No failure of this actor's.
            self._failures[name] = error
        except (Exception, anyio.get_cancelled_exc_class()) as error:
            await anyio.lowlevel.checkpoint_if_cancelled()  # The whole run may be, and not just what the actor awaited.
            self._failures[name] = RunError(f"{name} failed in round {envelope.message.round}: {describe(error)}")
            self._failures[name].__cause__ = error
        envelopes.clear()  # Large payloads need not outlive their turn.


@contextmanager
def _rare_full_collections() -> Iterator[None]:
    """A large round's messages outlive the young collections, and a full one walks all of torch's objects too."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _COLLECTIONS_PER_FULL_ONE))
    try:
        yield
    finally:
        if old < _COLLECTIONS_PER_FULL_ONE:  # Otherwise it is the user's choice, or that of a run beside this one.
            gc.set_threshold(young, middle, old)
