"""Hands each actor its mail, instant by instant, and moves the clock whenever all of them are idle.

An actor has a task only while it handles mail, and one task serves actor after actor until one of them really waits.
Another task then takes over the rest. So actors run side by side, and a client costs no task of its own.
"""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import anyio.lowlevel
from anyio.abc import TaskGroup

from ddpsa_actors.errors import InvariantViolation, RunError, WorkerError, describe
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.runtime.stepping import stepwise

Outbox = list[tuple[str, Message]]

_COLLECTIONS_PER_FULL_ONE = 200


class Gate(Protocol):
    """Stands between the actors and the network."""

    def sendable(self, sender: str, outbox: Outbox) -> Outbox:
        """What the network can carry."""

    def objection_to(self, envelope: Envelope) -> Any:
        """None for a message that may reach its recipient."""

    def turn_away(self, envelope: Envelope, objection: Any) -> None: ...


class ActorSystem:
    def __init__(self, network: Network, create: Callable[[str], Actor], gate: Gate) -> None:
        self.network = network
        self.actors: dict[str, Actor] = {}
        self._create, self._gate = create, gate
        self._turn: AbstractContextManager[None] = nullcontext()
        self._mailboxes: deque[tuple[str, list[Envelope]]] = deque()
        self._failures: dict[str, BaseException] = {}
        self._busy = 0
        self._all_idle: anyio.Event | None = None

    def actor(self, name: str) -> Actor:
        """Actors are created on first use, so clients that are never sampled cost nothing."""
        if name not in self.actors:
            self.actors[name] = self._create(name)
        return self.actors[name]

    async def run(
        self, is_finished: Callable[[], bool], new_turn: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """`is_finished` is asked whenever every actor is idle. `new_turn` is for actors that may use torch."""
        failures: list[BaseException] = []

        async def drive(tasks: TaskGroup) -> None:
            try:
                while not is_finished():
                    self._turn = new_turn()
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
        await self._serve(tasks)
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

    async def _serve(self, tasks: TaskGroup) -> None:
        def call_relief() -> None:
            if self._mailboxes:
                tasks.start_soon(self._serve, tasks)

        await stepwise(self._empty_mailboxes(), self._turn, call_relief)

    async def _empty_mailboxes(self) -> None:
        while self._mailboxes:
            name, envelopes = self._mailboxes.popleft()
            self._busy += 1
            await self._handle(name, envelopes)
            self._busy -= 1
        if self._all_idle and not self._busy:
            self._all_idle.set()

    async def _handle(self, name: str, envelopes: list[Envelope]) -> None:
        try:
            envelope = envelopes[0]
            actor = self.actor(name)
            for envelope in envelopes:
                if objection := self._gate.objection_to(envelope):
                    self._gate.turn_away(envelope, objection)
                else:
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
