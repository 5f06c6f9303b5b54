"""Runs in several threads take turns with settings that belong to the process, such as torch's, and hand them back."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

import anyio
from anyio.from_thread import start_blocking_portal

_LOCK = threading.RLock()
T = TypeVar("T")
HAS_OWN_LOOP = ContextVar("has_own_loop", default=False)
"""Whether `run_blocking` started the event loop, so that no task of the caller's waits in it."""


class _Held(threading.local):
    def __init__(self) -> None:
        self.scopes: list[SettingsScope] = []


_held = _Held()


class SettingsScope(ABC):
    """This is a stretch of work with the settings to itself. It may be entered again, and must not span an `await`."""

    @abstractmethod
    def apply(self) -> None: ...

    @abstractmethod
    def hand_back(self) -> None:
        """Undoes as much of `apply` as was done."""

    def __enter__(self) -> None:
        _LOCK.acquire()
        _held.scopes.append(self)
        try:
            self.apply()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            self.hand_back()
        finally:
            _held.scopes.pop()
            _LOCK.release()


@contextmanager
def outside_any_scope() -> Iterator[None]:
    """Leaves all scopes while this thread waits for another, which may need one of its own."""
    with ExitStack() as afterwards:
        while _held.scopes:
            scope = _held.scopes[-1]
            scope.__exit__()
            afterwards.callback(scope.__enter__)
        yield


def run_blocking(start: Callable[[], Awaitable[T]], stop: threading.Event | None = None) -> T:
    """Runs a coroutine to its end from ordinary code, even inside a notebook's running event loop.

    If the caller is interrupted while another thread does the work, `stop` is set, or else the work is cancelled.
    """

    async def in_own_loop() -> T:
        HAS_OWN_LOOP.set(True)
        return await start()

    if not _is_loop_running():
        return anyio.run(in_own_loop)
    with outside_any_scope(), start_blocking_portal() as portal:
        work = portal.start_task_soon(in_own_loop)
        try:
            return work.result()
        except KeyboardInterrupt:
            if stop is not None:
                stop.set()
                wait([work])
            raise


def _is_loop_running() -> bool:
    # anyio knows of any library's tasks, but not of a bare asyncio callback.
    for needs_a_loop in (anyio.get_cancelled_exc_class, asyncio.get_running_loop):
        with suppress(RuntimeError):
            needs_a_loop()
            return True
    return False
