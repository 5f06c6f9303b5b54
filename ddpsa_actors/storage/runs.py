"""Takes a simulation to its end, with or without a run folder, from the start or from a checkpoint."""

import logging
import tempfile
import threading
import time
import tomllib
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.errors import InputError, Interrupted, WorkerError
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.timed_network import Staged
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.learning import MakeLearner, prepare_learning
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.summary import honest_weights
from ddpsa_actors.simulation.unlisted_state import lost_state_warning
from ddpsa_actors.storage.checkpoint import KEY, Checkpoint, Content, JournalMark, Origin
from ddpsa_actors.storage.feature_cache import FeatureCache
from ddpsa_actors.storage.files import WriteError
from ddpsa_actors.storage.fingerprints import code_hashes, fingerprints, relocated
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.storage.formats import CHECKPOINT, CHECKPOINT_FORMAT, ROUNDS, TRACE
from ddpsa_actors.storage.journals import Journal, RoundJournal, Trace, covered_part
from ddpsa_actors.storage.migrations.checkpoints import with_generic_amplification
from ddpsa_actors.storage.migrations.models import earlier_fingerprint
from ddpsa_actors.storage.result import Result, result_of
from ddpsa_actors.storage.snapshots import restore, snapshot_of


@dataclass(frozen=True)
class Attachments:
    """This is what the caller brings to a run besides the scenario."""

    supplied: Supplied = field(default_factory=Supplied)
    observers: Sequence[Observer] = ()
    actors: Cast | None = None
    stop: threading.Event = field(default_factory=threading.Event)
    make_learner: MakeLearner = Learner
    cache: FeatureCache | None = None

    def python_only(self) -> list[str]:
        """Returns the arguments that no scenario file can stand in for."""
        return self.supplied.names() + (["actors"] if self.actors and self.actors.replacements() else [])


AttachmentsFor = Callable[[Scenario], Attachments]


class Run:
    def __init__(
        self,
        scenario: Scenario,
        attachments: Attachments,
        trace: bool = False,
        as_written: Scenario | None = None,
        key: bytes | None = None,
        has_generic_amplification: bool = False,
    ) -> None:
        """`as_written` is the scenario to record, if this one reads its files from somewhere else.

        The last two come from the checkpoint or the sweep that it belongs to.
        """
        self._as_written, self._has_generic_amplification = as_written or scenario, has_generic_amplification
        scenario = with_generic_amplification(scenario) if has_generic_amplification else scenario
        self._began, self._wall_seconds = time.perf_counter(), 0.0
        self._attachments = attachments
        self._journals: dict[str, Journal] = {ROUNDS: RoundJournal()} | ({TRACE: Trace()} if trace else {})
        learning = prepare_learning(scenario, attachments.supplied, attachments.make_learner, attachments.cache, key)
        observers = [*self._journals.values(), *attachments.observers]
        self.simulation = Simulation(scenario, learning, observers, attachments.actors)
        for warning in learning.warnings + self.simulation.warnings:  # At once, since the run may be long.
            log(logging.WARNING, warning)

    async def in_memory(self) -> Result:
        def between_rounds() -> None:
            self._wall_seconds = time.perf_counter() - self._began
            if self._is_asked_to_stop():
                raise Interrupted(f"Stopped after round {self.simulation.round}.")

        with tempfile.TemporaryFile(buffering=0) as spool:  # Memory stays level however long the run is.
            self._journals[ROUNDS].file = spool
            await self.simulation.run(between_rounds)
            return await self._result(None)

    async def start_in(self, folder: RunFolder, replaceable: Callable[[], Collection[Path]]) -> Result:
        """`replaceable` is asked, under the folder's lock, which files may give way."""
        scenario, python_only = self.simulation.scenario, self._attachments.python_only()
        origin = Origin(
            self._as_written.to_toml(),
            self._fingerprints(),
            code_hashes(scenario),
            python_only,
            self._has_generic_amplification,
        )
        marks = dict.fromkeys(self._journals, JournalMark(0, 0))
        with folder.locked():
            first = self._checkpoint(origin, marks)
            folder.begin(first, replaceable())
            return await self._continue_in(folder, first)

    async def resume_in(self, folder: RunFolder, checkpoint: Checkpoint) -> Result:
        """The caller holds the folder's lock."""
        self.restore_from(folder, checkpoint, "resumed")
        if lost := self.simulation.lost_state:
            self.simulation.warnings.append(lost_state_warning(lost))
            log(logging.WARNING, lost_state_warning(lost))
        self._wall_seconds = checkpoint.content.wall_seconds
        self._began -= self._wall_seconds
        return await self._continue_in(folder, checkpoint)

    def restore_from(self, folder: RunFolder, checkpoint: Checkpoint, purpose: str) -> None:
        """Puts the simulation where the checkpoint left it, unless one of its inputs has changed."""
        found, content = self._fingerprints(), checkpoint.content
        scenario, learning = self.simulation.scenario, self.simulation.learning
        if checkpoint.key != learning.key:
            raise InputError(f"The checkpoint in {folder.path} lacks this run's key, so the run cannot be {purpose}.")
        for what, fingerprint in content.origin.fingerprints.items():
            if found.get(what) != fingerprint and earlier_fingerprint(what, scenario, learning) != fingerprint:
                path = scenario.data.path
                where = f" in {path}" if path and what == "input data" else ""
                raise InputError(
                    f"The {what} has changed{where} since the run in {folder.path} began, so it cannot be {purpose}. "
                    "Nothing was touched. Put back what it started with, or start a new run."
                )
        restore(self.simulation, content.state, checkpoint.arrays)

    def _checkpoint(self, origin: Origin, marks: dict[str, JournalMark]) -> Checkpoint:
        state, arrays = snapshot_of(self.simulation)
        if key := self.simulation.learning.key:
            arrays[KEY] = np.frombuffer(key, np.uint8)
        return Checkpoint(Content(CHECKPOINT_FORMAT, origin, marks, self._wall_seconds, state), arrays)

    async def _continue_in(self, folder: RunFolder, checkpoint: Checkpoint) -> Result:
        simulation, origin, marks = self.simulation, checkpoint.content.origin, checkpoint.content.journals
        if self._attachments.cache:
            self._attachments.cache.open()
        covered = {name: covered_part(folder.path / name, marks[name]) for name in self._journals}

        def between_rounds() -> None:
            self._wall_seconds = time.perf_counter() - self._began
            is_stopping = self._is_asked_to_stop()
            if is_stopping:  # A resumed run begins with a fresh model, and would not know.
                simulation.learning.learner.require_no_kept_state()
            is_due = simulation.round % simulation.scenario.training.checkpoint_every == 0
            if is_due or is_stopping or simulation.is_finished:
                reached = {name: journal.durable_mark() for name, journal in self._journals.items()}
                folder.save(self._checkpoint(origin, reached))
            if is_stopping:
                raise Interrupted(f"Stopped after round {simulation.round}. Go on with: {folder.resume_command}")

        try:
            with ExitStack() as files:
                for name, journal in self._journals.items():
                    journal.file, journal.crc32 = files.enter_context(covered[name].open_at_end()), covered[name].crc32
                await simulation.run(between_rounds)
                self._trace_messages_in_flight()
                result = await self._result(folder)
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
                    if not (isinstance(envelope, Staged) and envelope.stage):  # That one was traced as lost.
                        trace.lost(envelope, "run ended")
            trace.flush()

    async def _result(self, folder: RunFolder | None) -> Result:
        def stop_if_asked() -> None:
            if self._attachments.stop.is_set():
                advice = f" Go on with: {folder.resume_command}" if folder else ""
                raise Interrupted(f"Stopped in the run without adversaries.{advice}")

        honest = await honest_weights(self.simulation, stop_if_asked) if self.simulation.cheats.all else None
        rounds = self._journals[ROUNDS].file
        rounds.seek(0)
        path = folder.path if folder else None
        return result_of(self.simulation, self._as_written, rounds.read(), self._wall_seconds, path, honest)

    def _is_asked_to_stop(self) -> bool:
        return self._attachments.stop.is_set() and not self.simulation.is_finished

    def _fingerprints(self) -> dict[str, str]:
        return fingerprints(self.simulation.learning, self.simulation.setup)


def run_as_begun(folder: RunFolder, checkpoint: Checkpoint, attachments_for: AttachmentsFor, call: str) -> Run:
    """Returns the folder's run before its first round. `call` names the function that the user gave its objects to."""
    origin = checkpoint.content.origin
    as_written = load_scenario(tomllib.loads(origin.scenario))
    scenario = relocated(as_written, folder.path, origin.code_hashes)
    if (attachments := attachments_for(scenario)).python_only() != origin.python_only:
        verb, arguments = call.rpartition(".")[2].capitalize(), "".join(f", {name}=..." for name in origin.python_only)
        raise InputError(f"{verb} this run as it was started: {call}({str(folder.path)!r}{arguments}).")
    trace = TRACE in checkpoint.content.journals
    return Run(scenario, attachments, trace, as_written, checkpoint.key, origin.has_generic_amplification)


def finished_simulation(folder: RunFolder, supplied: Supplied, actors: Cast | None, call: str) -> Simulation:
    """Returns the simulation of a finished run as it ended, with its data read again."""
    if not folder.has_checkpoint:
        raise InputError(f"{folder.path} is not the folder of a run. A sweep's runs are in its runs/ folder.")
    if not (checkpoint := Checkpoint.read(folder.path / CHECKPOINT)).is_finished:
        raise InputError(f"The run in {folder.path} is not finished. Finish it with: {folder.resume_command}")
    attachments = Attachments(supplied, actors=actors, cache=FeatureCache(folder.path))
    run = run_as_begun(folder, checkpoint, lambda scenario: attachments, call)
    run.restore_from(folder, checkpoint, "attacked")
    return run.simulation
