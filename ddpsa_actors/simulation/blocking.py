"""Runs a coroutine to its end from ordinary code, even inside a notebook's running event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import anyio

T = TypeVar("T")


def run_blocking(start: Callable[[], Awaitable[T]], stop: threading.Event | None = None) -> T:
    """`stop` is set if the caller is interrupted while another thread does the work."""
    if not _is_loop_running():
        return anyio.run(start)
    with ThreadPoolExecutor(max_workers=1) as thread:
        try:
            return thread.submit(anyio.run, start).result()
        except KeyboardInterrupt:
            if stop is not None:
                stop.set()
            raise


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
