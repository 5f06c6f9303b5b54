"""Runs each actor as a task on its own mailbox, and moves the clock whenever all of them are idle."""

import asyncio
import gc
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

from ddpsa_actors.errors import InvariantViolation, RunError, WorkerError, describe
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.mailbox import Mailbox
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.network import Network

# A waiting task takes over 1 kB. Past this many, those without mail end, and start again with their next.
_MAX_WAITING_TASKS = 1000
_COLLECTIONS_PER_FULL_ONE = 200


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


class ActorSystem:
    def __init__(self, network: Network, create: Callable[[str], Actor]) -> None:
        self.network = network
        self.actors: dict[str, Actor] = {}
        self._create = create
        self._mailboxes: dict[str, Mailbox] = {}
        self._failures: dict[str, BaseException] = {}
        self._busy = 0
        self._all_idle = asyncio.Event()

    def actor(self, name: str) -> Actor:
        """Actors are created on first use, so clients that are never sampled cost nothing."""
        if name not in self.actors:
            self.actors[name] = self._create(name)
        return self.actors[name]

    async def run(self, is_finished: Callable[[], bool]) -> None:
        """Delivers mail, instant by instant. `is_finished` is asked whenever every actor is idle."""
        failure = None
        async with asyncio.TaskGroup() as tasks:
            try:
                with _rare_full_collections():
                    while not is_finished():
                        await self._deliver(self.network.next_mail(), tasks)
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                failure = error  # Raised outside the task group, which would wrap it in an exception group.
            finally:
                self._close_mailboxes(keep=())
        if failure is not None:
            raise failure

    async def _deliver(self, mail: dict[str, list[Envelope]], tasks: asyncio.TaskGroup) -> None:
        if not mail:
            return
        if len(self._mailboxes) > _MAX_WAITING_TASKS + len(mail) and not mail.keys() <= self._mailboxes.keys():
            self._close_mailboxes(keep=mail)
        self._busy = len(mail)
        self._all_idle.clear()
        for name, envelopes in mail.items():
            if name not in self._mailboxes:
                self._mailboxes[name] = Mailbox()
                tasks.create_task(self._live(self.actor(name), self._mailboxes[name]))
            self._mailboxes[name].put(envelopes)
        await self._all_idle.wait()
        # Outboxes are emptied in the order of the mail, so the event loop's order decides nothing.
        for name in mail:
            if name in self._failures:
                raise self._failures.pop(name)
            outbox = self.actors[name].outbox
            self.network.send(name, outbox)
            outbox.clear()

    async def _live(self, actor: Actor, mailbox: Mailbox) -> None:
        while envelopes := await mailbox.get():
            await self._handle(actor, envelopes)
            envelopes.clear()  # A waiting task must not keep payloads alive.
            self._busy -= 1
            if not self._busy:
                self._all_idle.set()

    async def _handle(self, actor: Actor, envelopes: list[Envelope]) -> None:
        for envelope in envelopes:
            try:
                await actor.receive(envelope.sender, envelope.message)
            except (InvariantViolation, WorkerError, SystemExit) as interruption:  # No failure of this actor's.
                self._failures[actor.name] = interruption
                return
            except (Exception, asyncio.CancelledError) as error:  # Uncaught, a cancellation would hang the run.
                failure = RunError(f"{actor.name} failed in round {envelope.message.round}: {describe(error)}")
                failure.__cause__ = error
                self._failures[actor.name] = failure
                return

    def _close_mailboxes(self, keep: Container[str]) -> None:
        for name in [name for name in self._mailboxes if name not in keep]:
            self._mailboxes.pop(name).close()
