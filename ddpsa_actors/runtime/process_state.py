"""Settings that belong to the whole process, such as torch's. Runs take turns with them, and hand them back."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_LOCK = threading.RLock()


class _Held(threading.local):
    def __init__(self) -> None:
        self.scopes: list[SettingsScope] = []


_held = _Held()


class SettingsScope(ABC):
    """A stretch of work with the settings to itself. It may be entered again, and must not span an `await`."""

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
    """For waiting on another thread, which may need a turn of its own."""
    with ExitStack() as afterwards:
        while _held.scopes:
            scope = _held.scopes[-1]
            scope.__exit__()
            afterwards.callback(scope.__enter__)
        yield
