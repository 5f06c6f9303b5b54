"""Runs a coroutine to its end from ordinary code, even inside a notebook's running event loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def run_blocking(start: Callable[[], Coroutine[Any, Any, T]], stop: threading.Event | None = None) -> T:
    """`stop` is set if the caller is interrupted while another thread does the work."""
    if not _is_loop_running():
        return asyncio.run(start())
    with ThreadPoolExecutor(max_workers=1) as thread:
        try:
            return thread.submit(asyncio.run, start()).result()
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
