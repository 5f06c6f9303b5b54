"""A run's folder."""

import tomllib
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import safetensors.torch

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.layout import saved_tensors
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.checkpoint import Checkpoint
from ddpsa_actors.storage.feature_cache import cached_files
from ddpsa_actors.storage.files import (
    content_hash,
    is_json_with,
    json_bytes,
    refuse_to_replace,
    remove,
    remove_if_empty,
    table_bytes,
    with_hashes,
    write_atomically,
)
from ddpsa_actors.storage.folder import Folder
from ddpsa_actors.storage.formats import (
    CHECKPOINT,
    DATA,
    EXCHANGE,
    FEATURES,
    LEDGER,
    MODEL,
    RESULTS,
    RESULTS_OF_FORMAT_1,
    ROUNDS,
    SCENARIO,
    SUMMARY,
    TEST_CURVES,
    TRACE,
)
from ddpsa_actors.storage.journal_recovery import is_journal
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
        # A user may have edited the folder's scenario and run that. It can stay as it is.
        kept = [] if self.scenario_differs_from(first.content.origin.scenario) else [self.path / SCENARIO]
        refuse_to_replace(self.files_of_a_run(first.content.journals), [*replaced, *kept])
        remove_report(self.path)
        remove(path for path in replaced if path.name != CHECKPOINT)
        remove_if_empty(self.path / FEATURES)
        self.save(first)

    def save(self, checkpoint: Checkpoint) -> None:
        write_atomically(self.path / CHECKPOINT, checkpoint.to_bytes())
        if not (self.path / SCENARIO).exists():
            write_atomically(self.path / SCENARIO, checkpoint.content.origin.scenario.encode())

    def load(self) -> Checkpoint:
        """The checkpoint, once the folder's other files are seen to belong with it."""
        checkpoint = Checkpoint.read(self.path / CHECKPOINT)
        if self.scenario_differs_from(checkpoint.content.origin.scenario):
            raise InputError(
                f"{self.path / SCENARIO} was edited after the run began, and a run keeps its scenario. "
                "Undo the edit to resume, or run the file into a new folder."
            )
        refuse_to_replace([self.path / name for name in RESULTS], self._own_results(checkpoint))
        return checkpoint

    def finish(self, last: Checkpoint, simulation: Simulation, result: Result) -> None:
        """The checkpoint vouches for the results before they are written."""
        files = {
            MODEL: safetensors.torch.save(saved_tensors(result.model, simulation.scenario.saves_frozen)),
            DATA: json_bytes(result._predictor.description),
            LEDGER: table_bytes(simulation.ledger.by_client(result.privacy.unverified)),
            EXCHANGE: json_bytes(simulation.exchange.sample),
            **({TEST_CURVES: json_bytes(curves)} if (curves := result._metrics.curves) else {}),
            SUMMARY: json_bytes(result.summary),
        }
        hashes = {name: content_hash(name, content) for name, content in files.items()}
        if hashes != last.content.results:
            remove(self._own_results(last))
            self.save(replace(last, content=replace(last.content, results=hashes)))
        refuse_to_replace([self.path / name for name in files], with_hashes(self.path, hashes))
        for name, content in files.items():
            write_atomically(self.path / name, content)

    def _vouched_for_by(self, checkpoint: Checkpoint) -> list[Path]:
        journals = [self.path / name for name in (ROUNDS, TRACE) if name in checkpoint.content.journals]
        scenario = {SCENARIO: content_hash(SCENARIO, checkpoint.content.origin.scenario.encode())}
        own = [*self._own_results(checkpoint), *filter(is_journal, journals), *with_hashes(self.path, scenario)]
        return [*own, *cached_files(self.path), self.path / CHECKPOINT]

    def _own_results(self, checkpoint: Checkpoint) -> list[Path]:
        hashes = checkpoint.content.results
        if hashes is not None:
            return with_hashes(self.path, {name: hashes[name] for name in RESULTS if name in hashes})
        is_ours = is_json_with(self.path / SUMMARY, {"digest", "scenario_hash"}) or not (self.path / SUMMARY).exists()
        return [self.path / name for name in RESULTS_OF_FORMAT_1] if is_ours and checkpoint.is_finished else []

    def scenario_differs_from(self, text: str) -> bool:
        try:
            return tomllib.loads((self.path / SCENARIO).read_text(encoding="utf-8-sig")) != tomllib.loads(text)
        except FileNotFoundError:
            return False  # The next checkpoint writes it again.
        except (OSError, ValueError, RecursionError):
            return True
