"""What the folders of runs and sweeps have in common: one writer at a time, and no loss of anyone else's files."""

import os
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from filelock import FileLock, Timeout

from ddpsa_actors.errors import InputError
from ddpsa_actors.paths import usable_path
from ddpsa_actors.storage.files import PARTIAL_SUFFIX, writing

LOCK = ".lock"


class Folder(ABC):
    kind: ClassVar[str]
    marker: ClassVar[str]
    """The file whose content shows that the folder is ours, and which of its files are."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = usable_path(path, "The folder")

    @property
    def resume_command(self) -> str:
        return f"ddpsa resume {shlex.quote(str(self.path))}"

    @abstractmethod
    def own_files(self) -> list[Path]:
        """Those that the marker vouches for, in an order in which they can be removed. Raises if it is not ours."""

    def require_free(self, overwrite: bool) -> list[Path]:
        """Returns the files that a new result would replace."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder.")
        if all(each.name in (LOCK, self.marker + PARTIAL_SUFFIX) for each in self.path.glob("*")):
            return []
        refusal = f"{self.path} is not empty and is not a {self.kind} folder. Choose another --out."
        if not (self.path / self.marker).exists():
            raise InputError(refusal)
        try:
            own = self.own_files()
        except InputError as error:
            raise InputError(f"{refusal} {error}") from None
        if not overwrite:
            raise InputError(
                f"{self.path} already holds a {self.kind}. Choose another --out, replace it with --overwrite, "
                f"or continue it with: {self.resume_command}"
            )
        return own

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / LOCK, thread_local=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise InputError(f"Another process is writing to {self.path}.") from None
        try:
            yield
        finally:
            lock.release()
