"""A run's folder."""

import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path

import safetensors.torch

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.layout import saved_tensors
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.checkpoint import Checkpoint
from ddpsa_actors.storage.files import refuse_to_replace, remove, write_atomically, write_json
from ddpsa_actors.storage.folder import Folder
from ddpsa_actors.storage.formats import (
    CHECKPOINT,
    DATA,
    EXCHANGE,
    LEDGER,
    MODEL,
    RESULTS,
    ROUNDS,
    SCENARIO,
    SUMMARY,
    TRACE,
)
from ddpsa_actors.storage.report_files import remove_report
from ddpsa_actors.storage.result import Result


class RunFolder(Folder):
    kind, marker = "run", CHECKPOINT

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / CHECKPOINT).is_file()

    def own_files(self) -> list[Path]:
        return self._vouched_for_by(Checkpoint.read(self.path / CHECKPOINT))

    def files_of_a_run(self, journals: Iterable[str] = (ROUNDS,)) -> list[Path]:
        return [self.path / name for name in (*RESULTS, *journals, SCENARIO, CHECKPOINT)]

    def require_run(self) -> None:
        if not self.has_checkpoint:
            raise InputError(f"{self.path} has no {CHECKPOINT}, so there is no run to resume.")

    def begin(self, first: Checkpoint, replaced: Collection[Path]) -> None:
        """The old checkpoint gives way to the new in one step, so that the folder is always known to be ours."""
        refuse_to_replace(self.files_of_a_run(first.content.journals), replaced)
        remove_report(self.path)
        remove(path for path in replaced if path.name != CHECKPOINT)
        self.save(first)

    def save(self, checkpoint: Checkpoint) -> None:
        write_atomically(self.path / CHECKPOINT, checkpoint.to_bytes())
        if not (self.path / SCENARIO).exists():
            write_atomically(self.path / SCENARIO, checkpoint.content.origin.scenario.encode())

    def load(self) -> Checkpoint:
        """The checkpoint, once the folder's other files are seen to belong with it."""
        checkpoint = Checkpoint.read(self.path / CHECKPOINT)
        if self._scenario_differs_from(checkpoint.content.origin.scenario):
            raise InputError(
                f"{self.path / SCENARIO} was edited after the run began, and a run keeps its scenario. "
                "Undo the edit to resume, or run the file into a new folder."
            )
        refuse_to_replace(self.files_of_a_run(checkpoint.content.journals), self._vouched_for_by(checkpoint))
        return checkpoint

    def finish(self, simulation: Simulation, result: Result) -> None:
        write_atomically(self.path / MODEL, safetensors.torch.save(saved_tensors(result.model)))
        write_json(self.path / DATA, simulation.learning.problem.dataset.description())
        write_json(self.path / LEDGER, simulation.ledger.by_client())
        write_json(self.path / EXCHANGE, simulation.exchange.sample)
        write_json(self.path / SUMMARY, result.summary)

    def _vouched_for_by(self, checkpoint: Checkpoint) -> list[Path]:
        files = self.files_of_a_run(name for name in (ROUNDS, TRACE) if name in checkpoint.content.journals)
        return files if checkpoint.is_finished else [path for path in files if path.name not in RESULTS]

    def _scenario_differs_from(self, text: str) -> bool:
        try:
            return tomllib.loads((self.path / SCENARIO).read_text(encoding="utf-8-sig")) != tomllib.loads(text)
        except FileNotFoundError:
            return False  # The next checkpoint writes it again.
        except (OSError, ValueError, RecursionError):
            return True
