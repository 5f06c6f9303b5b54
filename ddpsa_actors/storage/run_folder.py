"""A run folder: its files, and the rules that keep them from being lost."""

import shlex
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import safetensors.torch
from filelock import FileLock, Timeout

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.layout import saved_tensors
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.checkpoint import Checkpoint
from ddpsa_actors.storage.files import PARTIAL_SUFFIX, write_atomically, write_json, writing
from ddpsa_actors.storage.formats import CHECKPOINT, DATA, EXCHANGE, LEDGER, MODEL, ROUNDS, SCENARIO, SUMMARY, TRACE
from ddpsa_actors.storage.result import Result

_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def resume_command(self) -> str:
        return f"ddpsa resume {shlex.quote(str(self.path))}"

    def require_free(self, overwrite: bool, marker: str = CHECKPOINT) -> None:
        """`marker` is the file by which an earlier result of the same kind is known."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder.")
        taken = [each for each in self.path.glob("*") if each.name != _LOCK and each.suffix != PARTIAL_SUFFIX]
        kind = "run" if marker == CHECKPOINT else "sweep"
        if taken and not (self.path / marker).exists():
            raise InputError(f"{self.path} is not empty and is not a {kind} folder. Choose another --out.")
        if taken and not overwrite:
            raise InputError(
                f"{self.path} already holds a {kind}. Choose another --out, replace it with --overwrite, "
                f"or continue it with: {self.resume_command}"
            )

    def require_run(self) -> None:
        if not (self.path / CHECKPOINT).is_file():
            raise InputError(f"{self.path} has no {CHECKPOINT}, so there is no run to resume.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / _LOCK, thread_local=False)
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

    def clear(self) -> None:
        """Removes an earlier run's files and no others. The checkpoint marks a run folder, so it goes last."""
        with writing(self.path):
            for name in (SUMMARY, EXCHANGE, LEDGER, DATA, MODEL, TRACE, ROUNDS, SCENARIO, CHECKPOINT):
                (self.path / name).unlink(missing_ok=True)

    def save(self, checkpoint: Checkpoint) -> None:
        write_atomically(self.path / CHECKPOINT, checkpoint.to_bytes())
        if not (self.path / SCENARIO).exists():
            write_atomically(self.path / SCENARIO, checkpoint.notes["scenario"].encode())

    def load(self) -> Checkpoint:
        """The checkpoint, once the folder's other files are seen to belong with it."""
        checkpoint = Checkpoint.read(self.path / CHECKPOINT)
        if self._scenario_differs_from(checkpoint.notes["scenario"]):
            raise InputError(
                f"{self.path / SCENARIO} was edited after the run began, and a run keeps its scenario. "
                "Undo the edit to resume, or run the file into a new folder."
            )
        for name, length in checkpoint.notes["lengths"].items():
            journal = self.path / name
            if (journal.stat().st_size if journal.exists() else 0) < length:
                raise InputError(f"{journal} is missing lines that the checkpoint covers. Restore it from a copy.")
        return checkpoint

    def open_journal(self, name: str, length: int) -> IO[bytes]:
        """Cut back to `length`: the rounds after the checkpoint are about to be run again."""
        with writing(self.path / name):
            file = (self.path / name).open("a+b", buffering=0)
            if file.tell() != length:
                file.truncate(length)
                file.seek(length)
        return file

    def finish(self, simulation: Simulation, result: Result) -> None:
        write_atomically(self.path / MODEL, safetensors.torch.save(saved_tensors(result.model)))
        write_json(self.path / DATA, simulation.learning.problem.dataset.description())
        write_json(self.path / LEDGER, simulation.ledger.by_client())
        write_json(self.path / EXCHANGE, simulation.exchange.sample)
        write_json(self.path / SUMMARY, result.summary)

    def _scenario_differs_from(self, text: str) -> bool:
        try:
            return tomllib.loads((self.path / SCENARIO).read_text(encoding="utf-8-sig")) != tomllib.loads(text)
        except FileNotFoundError:
            return False  # The next checkpoint writes it again.
        except (UnicodeDecodeError, tomllib.TOMLDecodeError):
            return True
