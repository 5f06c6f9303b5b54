"""Awaits a coroutine step by step, so that something can be done around each step, under any event loop."""

import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractContextManager
from typing import Any


@types.coroutine
def stepwise(
    coroutine: Coroutine[Any, Any, None], around_step: AbstractContextManager[None], on_wait: Callable[[], None]
) -> Generator[Any, Any, None]:
    """A step runs up to the coroutine's next real wait."""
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
