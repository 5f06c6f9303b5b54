"""Runs a coroutine to its end from ordinary code, even inside a notebook's running event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import TypeVar

import anyio
from anyio.from_thread import start_blocking_portal

from ddpsa_actors.runtime.process_state import outside_any_scope

T = TypeVar("T")


def run_blocking(start: Callable[[], Awaitable[T]], stop: threading.Event | None = None) -> T:
    """If the caller is interrupted while another thread does the work, `stop` is set, or else the work is cancelled."""
    if not _is_loop_running():
        return anyio.run(start)
    with outside_any_scope(), start_blocking_portal() as portal:
        work = portal.start_task_soon(start)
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
