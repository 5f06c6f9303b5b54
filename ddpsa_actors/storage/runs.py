"""Takes a simulation to its end, with or without a run folder, from the start or from a checkpoint."""

import logging
import shlex
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.errors import InputError, Interrupted, RunError, WorkerError
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.ledger import STATISTICS
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.streams import streams_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.learning import LearningParts, MakeLearner
from ddpsa_actors.simulation.collectors.traffic import FailingRound
from ddpsa_actors.simulation.preparation import Preparation
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.summary import Json, cheat_report, honest_weights
from ddpsa_actors.storage.checkpoint import Checkpoint, Content, JournalMark, Origin
from ddpsa_actors.storage.feature_cache import FeatureCache
from ddpsa_actors.storage.files import CHECKPOINT_FORMAT, ROUNDS, TRACE, WriteError
from ddpsa_actors.storage.fingerprints import changed_input, code_hashes, fingerprints, relocated
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.storage.journals import Journal, RoundJournal, Trace, covered_part, parsed_rounds
from ddpsa_actors.storage.migrations.models import with_loss_as_begun
from ddpsa_actors.storage.migrations.scenarios import as_begun, stored_scenario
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
    is_chosen: bool = False
    """Whether a sweep chooses between this run and others."""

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
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """`as_written` is the scenario to record, if its files have moved. The run will go on from `checkpoint`."""
        self._as_written = as_written or scenario
        self._began, self._wall_seconds = time.perf_counter(), 0.0
        self._attachments = attachments
        self._journals: dict[str, Journal] = {ROUNDS: RoundJournal()} | ({TRACE: Trace()} if trace else {})
        self._observers = [*self._journals.values(), *attachments.observers]
        self._platforms = checkpoint.content.platforms if checkpoint else []
        self._caveats = checkpoint.content.origin.caveats if checkpoint else []
        preparation = Preparation(scenario, attachments.supplied, checkpoint.key if checkpoint else None)
        self._awaiting_statistics = None if checkpoint or not preparation.statistics else preparation
        """It is set until the statistics are taken, which decide the features and so all the rest."""
        if checkpoint and preparation.statistics:
            restore({STATISTICS: preparation.statistics}, checkpoint.content.state, checkpoint.arrays)
        if not self._awaiting_statistics:
            self._assemble(preparation, checkpoint)

    async def _take_statistics(self) -> None:
        if preparation := self._awaiting_statistics:
            await preparation.take_statistics(self._attachments.actors, self._observers)
            self._awaiting_statistics = None
            self._assemble(preparation, None)

    def _assemble(self, preparation: Preparation, checkpoint: Checkpoint | None) -> None:
        attachments, scenario = self._attachments, preparation.scenario
        origin = checkpoint.content.origin if checkpoint else None
        first_format = origin.first_format if origin else CHECKPOINT_FORMAT
        learning = preparation.learning(
            lambda problem, settings: attachments.make_learner(with_loss_as_begun(problem, first_format), settings),
            attachments.cache,
            origin.chosen if origin else None,
        )
        self._as_written = self._as_written.with_chosen(learning.chosen)
        if checkpoint and not checkpoint.is_finished and self._platforms[-1] != learning.learner.platform():
            learning = self._on_another_platform(scenario, learning, checkpoint)
        if origin:
            scenario = as_begun(scenario, origin.scenario, first_format, len(learning.problem.dataset.sizes))
        is_chosen = origin.is_chosen if origin else attachments.is_chosen
        self.simulation = Simulation(scenario, learning, self._observers, attachments.actors, is_chosen)
        for warning in learning.warnings + self.simulation.warnings:  # At once, since the run may be long.
            log(logging.WARNING, warning)

    def _on_another_platform(
        self, scenario: Scenario, learning: LearningParts, checkpoint: Checkpoint
    ) -> LearningParts:
        """Rounds after the checkpoint may have been sent before, and here their values could differ in the last bits.

        Under the same noise, that difference would be released as it is.
        """
        round, was_known = checkpoint.content.state.round, bool(self._platforms[-1])
        self._platforms = [*self._platforms, learning.learner.platform()]
        if key := checkpoint.key:
            log(logging.WARNING, f"This is another platform, so the rounds after round {round:,} get fresh noise.")
            learning = replace(learning, key=key.renewed_after(round))
            learning.learner.draw_from(streams_of(scenario.seed, learning.key))
        elif was_known:
            log(logging.WARNING, "This is another platform, so the result may differ from an unbroken run's.")
        return learning

    async def in_memory(self) -> Result:
        def between_rounds() -> None:
            self._wall_seconds = time.perf_counter() - self._began
            if self._is_asked_to_stop():
                raise Interrupted(f"Stopped after round {self.simulation.round}.")

        await self._take_statistics()
        with tempfile.TemporaryFile(buffering=0) as spool:  # Memory stays level however long the run is.
            self._journals[ROUNDS].file = spool
            await self.simulation.run(between_rounds)
            await self.simulation.evaluate(self._observers)
            return self._result(None, await self._cheat_report(None))

    async def start_in(self, folder: RunFolder, overwrite: bool = False) -> Result:
        with self._saving_violations(folder.for_new_work):
            await self._take_statistics()
        scenario, python_only = self.simulation.scenario, self._attachments.python_only()
        origin = Origin(
            self._as_written.to_toml(),
            fingerprints(self.simulation),
            code_hashes(scenario),
            python_only,
            phases=list(self.simulation.learning.phases),
            is_chosen=self._attachments.is_chosen,
            chosen=self.simulation.learning.chosen,
        )
        self._platforms = [self.simulation.learning.learner.platform()]
        first = self._checkpoint(origin, dict.fromkeys(self._journals, JournalMark(0, 0)))
        with folder.begin(first, overwrite) as begun:
            if (cache := self._attachments.cache) and begun is not folder:
                cache.folder = begun.path
            return await self._continue_in(begun, first)

    @contextmanager
    def _saving_violations(self, folder: RunFolder) -> Iterator[None]:
        try:
            yield
        except (WriteError, WorkerError):
            raise
        except RunError as error:
            for failing in (each for each in self._observers if isinstance(each, FailingRound)):
                with suppress(WriteError, InputError):  # The violation matters more than why it cannot be saved.
                    folder.save_violation(failing.violation(error, self._as_written))
                    error.add_note(f"See its round with: ddpsa report {shlex.quote(str(folder.path))}")
            raise

    async def resume_in(self, folder: RunFolder, checkpoint: Checkpoint) -> Result:
        """The caller holds the folder's lock."""
        self.restore_from(folder, checkpoint, "resumed")
        if not checkpoint.is_finished:
            self.simulation.unlisted.require_nothing_lost()
        self._wall_seconds = checkpoint.content.wall_seconds
        self._began -= self._wall_seconds
        if not folder.is_read_only:
            return await self._continue_in(folder, checkpoint)
        self._journals[ROUNDS].file = covered_part(folder.path / ROUNDS, checkpoint.content.journals[ROUNDS]).copy()
        cheats = checkpoint.content.cheat_report
        return self._result(folder, await self._cheat_report(folder) if cheats is None else cheats)

    def restore_from(self, folder: RunFolder, checkpoint: Checkpoint, purpose: str) -> None:
        """Puts the simulation where the checkpoint left it, unless one of its inputs has changed."""
        content = checkpoint.content
        scenario, learning = self.simulation.scenario, self.simulation.learning
        if learning.key and not (checkpoint.key or checkpoint.is_finished):
            raise InputError(f"The checkpoint in {folder.path} lacks this run's key, so the run cannot be {purpose}.")
        has_moved = content.platforms[0] != learning.learner.platform()
        if what := changed_input(content.origin.fingerprints, self.simulation, has_moved):
            path = scenario.data.path
            where = f" in {path}" if path and what == "input data" else ""
            raise InputError(
                f"The {what} has changed{where} since the run in {folder.path} began, so it cannot be {purpose}. "
                "Nothing was touched. Put back what it started with, or start a new run."
            )
        restore(self.simulation.stateful_parts(), content.state, checkpoint.arrays)

    def _checkpoint(self, origin: Origin, marks: dict[str, JournalMark], cheats: Json | None = None) -> Checkpoint:
        """With the report on `cheats`, nothing is left to draw, and the key stays out."""
        state, arrays = snapshot_of(self.simulation)
        content = Content(CHECKPOINT_FORMAT, origin, marks, self._wall_seconds, state, self._platforms, cheats)
        return Checkpoint(content, arrays).with_key(self.simulation.learning.key if cheats is None else None)

    async def _continue_in(self, folder: RunFolder, checkpoint: Checkpoint) -> Result:
        simulation, origin, marks = self.simulation, checkpoint.content.origin, checkpoint.content.journals
        if self._attachments.cache:
            self._attachments.cache.open()
        covered = {name: covered_part(folder.path / name, marks[name]) for name in self._journals}

        def reached() -> dict[str, JournalMark]:
            return {name: journal.durable_mark() for name, journal in self._journals.items()}

        def between_rounds() -> None:
            self._wall_seconds = time.perf_counter() - self._began
            is_stopping = self._is_asked_to_stop()
            is_due = simulation.round % simulation.scenario.training.checkpoint_every == 0
            if is_due or is_stopping or simulation.is_finished:
                folder.save(self._checkpoint(origin, reached()))
            if is_stopping:
                raise Interrupted(f"Stopped after round {simulation.round}. Go on with: {folder.resume_command}")

        try:
            with self._saving_violations(folder), ExitStack() as files:
                for name, journal in self._journals.items():
                    journal.file, journal.crc32 = files.enter_context(covered[name].open_at_end()), covered[name].crc32
                if simulation.statistics and TRACE in self._journals and not marks[TRACE].length:
                    self._journals[TRACE].flush()  # No resume would send the statistics again.
                    folder.save(self._checkpoint(origin, reached()))
                await simulation.run(between_rounds)
                if (cheats := checkpoint.content.cheat_report) is None:
                    await simulation.evaluate(self._observers)
                    cheats = await self._cheat_report(folder)
                    if simulation.learning.key:  # Before any result, so that no finished folder holds the key.
                        folder.save(self._checkpoint(origin, reached(), cheats))
                self._trace_messages_in_flight()
                result = self._result(folder, cheats)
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
            self.simulation.network.hooks.attach([trace])
            self.simulation.network.drop_all("run ended")
            trace.flush()

    async def _cheat_report(self, folder: RunFolder | None) -> Json:
        def stop_if_asked() -> None:
            if self._attachments.stop.is_set():
                advice = f" Go on with: {folder.resume_command}" if folder else ""
                raise Interrupted(f"Stopped in the run without adversaries.{advice}")

        honest = await honest_weights(self.simulation, stop_if_asked) if self.simulation.cheats.all else None
        return cheat_report(self.simulation, parsed_rounds(self._round_lines()), honest)

    def _result(self, folder: RunFolder | None, cheats: Json) -> Result:
        path, platforms = folder.home if folder else None, list(filter(None, self._platforms))
        further = cheats | ({"platforms": platforms} if platforms else {})
        result = result_of(self.simulation, self._as_written, self._round_lines(), self._wall_seconds, path, further)
        return replace(result, privacy=result.privacy.with_notes(self._caveats))

    def _round_lines(self) -> bytes:
        rounds = self._journals[ROUNDS].file
        rounds.seek(0)
        return rounds.read()

    def _is_asked_to_stop(self) -> bool:
        return self._attachments.stop.is_set() and not self.simulation.is_finished


def run_as_begun(folder: RunFolder, checkpoint: Checkpoint, attachments_for: AttachmentsFor, call: str) -> Run:
    """Returns the folder's run before its first round. `call` names the function that the user gave its objects to."""
    origin = checkpoint.content.origin
    as_written = stored_scenario(origin.scenario, origin.chosen)
    scenario = relocated(as_written, folder.path, origin.code_hashes)
    if (attachments := attachments_for(scenario)).python_only() != origin.python_only:
        verb, arguments = call.rpartition(".")[2].capitalize(), "".join(f", {name}=..." for name in origin.python_only)
        raise InputError(f"{verb} this run as it was started: {call}({str(folder.path)!r}{arguments}).")
    trace = TRACE in checkpoint.content.journals
    return Run(scenario, attachments, trace, as_written, checkpoint)


def finished_simulation(folder: RunFolder, supplied: Supplied, actors: Cast | None, call: str) -> Simulation:
    """Returns the simulation of a finished run as it ended, with its data read again."""
    if not folder.has_checkpoint:
        raise InputError(f"{folder.path} is not the folder of a run. A sweep's runs are in its runs/ folder.")
    if not (checkpoint := folder.read_checkpoint()).is_finished:
        raise InputError(f"The run in {folder.path} is not finished. Finish it with: {folder.resume_command}")
    attachments = Attachments(supplied, actors=actors, cache=FeatureCache(folder.path))
    run = run_as_begun(folder, checkpoint, lambda scenario: attachments, call)
    run.restore_from(folder, checkpoint, "attacked")
    return run.simulation
