"""Hands each actor its mail, instant by instant, and moves the clock whenever all of them are idle.

An actor has a task only while it handles mail, and one task serves actor after actor until one of them really waits.
Another task then takes over the rest. So actors run side by side, and a client costs no task of its own.
"""

import gc
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, Protocol

import anyio.lowlevel
from anyio.abc import TaskGroup

from ddpsa_actors.errors import InvariantViolation, RunError, WorkerError, describe, place_of
from ddpsa_actors.runtime.messages import Envelope, Message, Outbox, Outboxes
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.runtime.state import Stateful
from ddpsa_actors.runtime.threads import HAS_OWN_LOOP

# In a loop of its own, a run pauses only to notice a cancellation, and a pause is a twentieth of a small round.
_SECONDS_BETWEEN_PAUSES = 0.05
_ACTORS_AT_ONCE = 2048

_COLLECTIONS_PER_FULL_ONE = 200
_OBJECTS_PER_ACTOR = 30


class Receiver(Stateful, Protocol):
    """This is an actor, or something that stands around one."""

    outbox: Outbox

    async def receive(self, sender: str, message: Message) -> None: ...


class Gate(Protocol):
    """A gate stands between the actors and the network."""

    def sendable(self, outboxes: Outboxes) -> Outboxes:
        """Returns the messages that the network can carry."""

    def clears(self, mail: Iterable[Envelope]) -> bool:
        """Returns True only if it would object to none of them. It is quicker to see that for many at once."""

    def objection_to(self, envelope: Envelope) -> Any:
        """Returns None for a message that may reach its recipient."""

    def turn_away(self, envelope: Envelope, objection: Any) -> None: ...


class ActorSystem:
    def __init__(
        self,
        network: Network,
        create: Callable[[str], Receiver],
        gate: Gate,
        busy_actors: int = 0,
        may_wait: bool = True,
    ) -> None:
        """`busy_actors` is about how many have mail at one instant.

        Unless they `may_wait` for each other, they are served a part at a time, which takes less memory.
        """
        self._busy_actors, self._may_wait = busy_actors, may_wait
        self.network = network
        self.actors: dict[str, Receiver] = {}
        self._create, self._gate = create, gate
        self._scope: AbstractContextManager[None] = nullcontext()
        self._mailboxes: deque[tuple[str, list[Envelope]]] = deque()
        self._failures: dict[str, BaseException] = {}
        self._busy, self._next_pause, self._is_cleared = 0, 0.0, False
        self._all_idle: anyio.Event | None = None

    def actor(self, name: str) -> Receiver:
        """Actors are created on first use, so clients that are never sampled cost nothing."""
        if name not in self.actors:
            self.actors[name] = self._create(name)
        return self.actors[name]

    async def run(
        self, is_finished: Callable[[], bool], new_scope: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """`is_finished` is asked whenever every actor is idle. `new_scope` is for actors that may use torch."""
        failures: list[BaseException] = []

        async def drive(tasks: TaskGroup) -> None:
            try:
                while not is_finished():
                    self._scope = new_scope()
                    await self._deliver(self.network.next_mail(), tasks)
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                failures.append(error)  # Raised outside the task group, which would wrap it in an exception group.
                tasks.cancel_scope.cancel()

        with _rare_collections(self._busy_actors):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(drive, tasks)
        if failures:
            raise failures.pop()

    async def _deliver(self, mail: dict[str, list[Envelope]], tasks: TaskGroup) -> None:
        if self.network.clock.rang_alarms and time.monotonic() >= self._next_pause:  # As at the start of a round.
            await anyio.lowlevel.checkpoint()
            self._next_pause = time.monotonic() + (_SECONDS_BETWEEN_PAUSES if HAS_OWN_LOOP.get() else 0.0)
        names, self._is_cleared = list(mail), self._gate.clears(chain.from_iterable(mail.values()))
        step = max(1, len(names)) if self._may_wait else _ACTORS_AT_ONCE
        for start in range(0, len(names), step):
            some = names[start : start + step]
            self._mailboxes.extend(zip(some, map(mail.pop, some), strict=True))
            await self._serve(tasks)
            if self._busy:
                self._all_idle = anyio.Event()
                await self._all_idle.wait()
            # In the order of the mail, so that the event loop's order decides nothing.
            if self._failures:
                raise self._failures.pop(next(name for name in some if name in self._failures))
            outboxes = [(name, outbox) for name in some if (outbox := self.actors[name].outbox)]
            self.network.send_all(self._gate.sendable(outboxes))
            for _, outbox in outboxes:
                outbox.clear()

    async def _serve(self, tasks: TaskGroup) -> None:
        def call_relief() -> None:
            if self._mailboxes:
                tasks.start_soon(self._serve, tasks)

        await stepwise(self._empty_mailboxes(), self._scope, call_relief)

    async def _empty_mailboxes(self) -> None:
        mailboxes, actors, gate, is_cleared = self._mailboxes, self.actors, self._gate, self._is_cleared
        self._busy += 1
        while mailboxes:
            name, envelopes = mailboxes.popleft()
            envelope = envelopes[0]
            try:
                receive = (actors.get(name) or self.actor(name)).receive
                for envelope in envelopes:
                    if is_cleared or not (objection := gate.objection_to(envelope)):
                        await receive(envelope[0], envelope[2])
                    else:
                        gate.turn_away(envelope, objection)
            except (Exception, KeyboardInterrupt, SystemExit, anyio.get_cancelled_exc_class()) as error:
                await self._fail(name, envelope, error)
            envelopes.clear()  # Large payloads need not outlive their turn.
        self._busy -= 1
        if self._all_idle and not self._busy:
            self._all_idle.set()

    async def _fail(self, name: str, envelope: Envelope, error: BaseException) -> None:
        self._mailboxes.clear()  # The first failure in the mail's order ends the run, and these come later.
        if isinstance(error, InvariantViolation | WorkerError | KeyboardInterrupt | SystemExit):  # Not this actor's.
            self._failures[name] = error
            return
        await anyio.lowlevel.checkpoint_if_cancelled()  # The whole run may be, and not just what the actor awaited.
        cause = f"{describe(error)}{place_of(error)}"
        self._failures[name] = RunError(f"{name} failed in round {envelope.message.round}: {cause}")
        self._failures[name].__cause__ = error


@contextmanager
def _rare_collections(actors: int) -> Iterator[None]:
    """A large round's messages would be walked again and again, and a full collection walks all of torch too."""
    young, middle, old = gc.get_threshold()
    if old >= _COLLECTIONS_PER_FULL_ONE:  # It is the user's choice, or that of a run beside this one.
        yield
        return
    gc.set_threshold(young and max(young, _OBJECTS_PER_ACTOR * actors), middle, _COLLECTIONS_PER_FULL_ONE)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@types.coroutine
def stepwise(
    coroutine: Coroutine[Any, Any, None], around_step: AbstractContextManager[None], on_wait: Callable[[], None]
) -> Generator[Any, Any, None]:
    """Awaits a coroutine step by step, under any event loop. A step runs up to the coroutine's next real wait."""
    resume, value = coroutine.send, None
    while True:
        try:
            with around_step:
                request = resume(value)
        except StopIteration:
            return
        on_wait()
        try:
            resume, value = coroutine.send, (yield request)
        except BaseException as error:
            resume, value = coroutine.throw, error
