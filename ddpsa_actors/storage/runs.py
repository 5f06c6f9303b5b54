"""Takes a simulation to its end, with or without a run folder, from the start or from a checkpoint."""

import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from ddpsa_actors.errors import InputError, Interrupted, WorkerError
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.learning import MakeLearner, prepare_learning
from ddpsa_actors.simulation.cast import Cast
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.checkpoint import Checkpoint
from ddpsa_actors.storage.files import WriteError
from ddpsa_actors.storage.fingerprints import fingerprints
from ddpsa_actors.storage.formats import ROUNDS, TRACE
from ddpsa_actors.storage.journals import Journal, RoundJournal, Trace
from ddpsa_actors.storage.result import Result, result_of
from ddpsa_actors.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Attachments:
    """What the caller brings to a run besides the scenario."""

    supplied: Supplied = field(default_factory=Supplied)
    observers: Sequence[Observer] = ()
    actors: Cast | None = None
    stop: threading.Event = field(default_factory=threading.Event)
    make_learner: MakeLearner = Learner

    def python_only(self) -> list[str]:
        """The arguments that no scenario file can stand in for."""
        return self.supplied.names() + (["actors"] if self.actors and self.actors.replacements() else [])


class Run:
    def __init__(self, scenario: Scenario, attachments: Attachments, trace: bool = False) -> None:
        self._began, self._wall_seconds = time.perf_counter(), 0.0
        self._attachments = attachments
        self._journals: dict[str, Journal] = {ROUNDS: RoundJournal()} | ({TRACE: Trace()} if trace else {})
        learning = prepare_learning(scenario, attachments.supplied, attachments.make_learner)
        observers = [*self._journals.values(), *attachments.observers]
        self.simulation = Simulation(scenario, learning, observers, attachments.actors)

    async def in_memory(self) -> Result:
        def between_rounds() -> None:
            self._wall_seconds = time.perf_counter() - self._began
            if self._is_asked_to_stop():
                raise Interrupted(f"Stopped after round {self.simulation.round}.")

        with tempfile.TemporaryFile(buffering=0) as spool:  # Memory stays level however long the run is.
            self._journals[ROUNDS].file = spool
            await self.simulation.run(between_rounds)
            return self._result(None)

    async def start_in(self, folder: RunFolder, overwrite: bool, as_written: Scenario | None = None) -> Result:
        """`as_written` is the scenario to record, if this one runs on copies of its files."""
        notes = {
            "scenario": (as_written or self.simulation.scenario).to_toml(),
            "fingerprints": self._fingerprints(),
            "python_only": self._attachments.python_only(),
            "lengths": dict.fromkeys(self._journals, 0),
            "wall_seconds": 0.0,
        }
        with folder.locked():
            folder.require_free(overwrite)
            folder.clear()
            folder.save(Checkpoint.of(self.simulation, notes))
            return await self._continue_in(folder, notes)

    async def resume_in(self, folder: RunFolder, checkpoint: Checkpoint) -> Result:
        """The caller holds the folder's lock."""
        found = self._fingerprints()
        for what, fingerprint in checkpoint.notes["fingerprints"].items():
            if found.get(what) != fingerprint:
                raise InputError(
                    f"The {what} has changed since the run in {folder.path} began, so it cannot be resumed. "
                    "Nothing was touched. Put back what it started with, or start a new run."
                )
        checkpoint.restore(self.simulation)
        self._wall_seconds = checkpoint.notes["wall_seconds"]
        self._began -= self._wall_seconds
        return await self._continue_in(folder, checkpoint.notes)

    async def _continue_in(self, folder: RunFolder, notes: dict[str, Any]) -> Result:
        simulation = self.simulation

        def between_rounds() -> None:
            self._wall_seconds = time.perf_counter() - self._began
            is_stopping = self._is_asked_to_stop()
            is_due = simulation.round % simulation.scenario.training.checkpoint_every == 0
            if is_due or is_stopping or simulation.is_finished:
                lengths = {name: journal.durable_length() for name, journal in self._journals.items()}
                folder.save(Checkpoint.of(simulation, notes | {"lengths": lengths, "wall_seconds": self._wall_seconds}))
            if is_stopping:
                raise Interrupted(f"Stopped after round {simulation.round}. Go on with: {folder.resume_command}")

        try:
            with ExitStack() as files:
                for name, journal in self._journals.items():
                    journal.file = files.enter_context(folder.open_journal(name, notes["lengths"][name]))
                await simulation.run(between_rounds)
                self._trace_messages_in_flight()
                result = self._result(folder)
                folder.finish(simulation, result)
                return result
        except WriteError as error:
            advice = f"The last checkpoint is intact. Once there is room, go on with: {folder.resume_command}"
            raise WriteError(f"{error} {advice}") from error
        except WorkerError as error:
            advice = f"The last checkpoint is intact. Go on, with or without workers: {folder.resume_command}"
            raise WorkerError(f"{error}\n{advice}") from error

    def _trace_messages_in_flight(self) -> None:
        if isinstance(trace := self._journals.get(TRACE), Trace):
            for _, envelopes in sorted(self.simulation.network.clock.in_flight.items()):
                for envelope in envelopes:
                    trace.lost(envelope, "run ended")
            trace.flush()

    def _result(self, folder: RunFolder | None) -> Result:
        rounds = self._journals[ROUNDS].file
        rounds.seek(0)
        return result_of(self.simulation, rounds.read(), self._wall_seconds, folder.path if folder else None)

    def _is_asked_to_stop(self) -> bool:
        return self._attachments.stop.is_set() and not self.simulation.is_finished

    def _fingerprints(self) -> dict[str, str]:
        return fingerprints(self.simulation.learning, self.simulation.scenario)
