"""The folders of runs and sweeps."""

import os
import shutil
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import safetensors.torch
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.layout import saved_tensors
from ddpsa_actors.paths import usable_path
from ddpsa_actors.scenario.grid import Analysis
from ddpsa_actors.scenario.ignored_keys import without
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.checkpoint import Checkpoint
from ddpsa_actors.storage.files import (
    ATTACK,
    CHECKPOINT,
    CHECKPOINT_FORMAT,
    DATA,
    EXCHANGE,
    FEATURES,
    FORMAT,
    LEDGER,
    LOCK,
    MANIFEST,
    MODEL,
    PARTIAL_SUFFIX,
    REFERENCES,
    RELEASE_FILES,
    RESULTS,
    ROUNDS,
    SCENARIO,
    SUCCESSOR,
    SUMMARY,
    SWEEP_PLAN,
    SWEEP_TABLES,
    TEST_CURVES,
    TRACE,
    VIOLATION,
    Changes,
    content_hash,
    json_bytes,
    later_release_error,
    read_json,
    refuse_to_replace,
    remove,
    remove_if_empty,
    resume_command,
    write_atomically,
    write_json,
    writing,
)
from ddpsa_actors.storage.journals import is_edited
from ddpsa_actors.storage.manifest import Manifest, report_files
from ddpsa_actors.storage.migrations.scenarios import migrated_plan
from ddpsa_actors.storage.release import release_files
from ddpsa_actors.storage.result import Result

RunName = Annotated[str, Field(pattern=r"^runs/[0-9]{4,5}$")]


class Folder(ABC):
    """The folder of a run or a sweep has one writer at a time, and loses none of anyone else's files."""

    kind: ClassVar[str]
    marker: ClassVar[str]
    """The file whose content shows that the folder is of this kind."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = self.home = usable_path(path, "The folder")
        """Where its files are, and where they are to end up."""
        self.is_read_only = False

    @property
    def resume_command(self) -> str:
        return resume_command(self.home)

    @abstractmethod
    def own_files(self) -> list[Path]:
        """Returns the files that a new result would replace. It raises if the marker is not ours."""

    def require_free(self, overwrite: bool) -> list[Path]:
        """Returns the files that a new result would replace."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder.")
        leftovers = LOCK, MANIFEST, MANIFEST + PARTIAL_SUFFIX, self.marker + PARTIAL_SUFFIX, VIOLATION
        if all(each.name in leftovers for each in self.path.glob("*")):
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

    @property
    def current(self) -> Self:
        """Returns the folder whose work `resume` takes up: an unfinished replacement, or else this one."""
        return self._successor if (self._successor.path / self.marker).is_file() else self

    @property
    def for_new_work(self) -> Self:
        """Returns the folder in which work that has not begun can leave a file, without touching earlier results."""
        return self._successor if (self.path / self.marker).is_file() else self

    @property
    def _successor(self) -> Self:
        successor = type(self)(self.path / SUCCESSOR)
        successor.home = self.path
        return successor

    @contextmanager
    def beginning(self, overwrite: bool, names: Iterable[str], kept: Collection[str] = ()) -> Iterator[Self]:
        """Yields where to write the files of these names. Earlier results stay whole until the block has ended well.

        `kept` are those among them that may stay as the user has them.
        """
        with self.locked():
            replaced = self.require_free(overwrite)
            refuse_to_replace((self.path / name for name in names if name not in kept), set(replaced))
            if not replaced:
                yield self
                return
            self._discard_successor()
            try:
                yield self._successor
            finally:
                if self.current is self:  # It never began.
                    self._discard_successor()
            self._take_over()

    @contextmanager
    def continuing(self) -> Iterator[Self]:
        """Yields `current`. A finished folder that may not be written is only read, and needs no lock."""
        written = (each for each in (self.path, self.path / LOCK, self.path / ROUNDS) if each.exists())
        self.is_read_only = (self.path / SUMMARY).exists() and not all(os.access(each, os.W_OK) for each in written)
        if self.is_read_only:
            yield self
            return
        with self.locked():
            yield (current := self.current)
            if current is not self:
                self._take_over()

    def _take_over(self) -> None:
        """The new files are copied, so that after a crash `resume` finds them all and can do this again."""
        source = self._successor.path
        outdated = self.own_files() if (self.path / self.marker).exists() else []
        inner = {path.parent.relative_to(source) for path in source.glob(f"*/*/{MANIFEST}")}
        inner |= {path.parent.relative_to(self.path) for path in outdated if path.name == CHECKPOINT}
        by_folder: dict[Path, list[Path]] = {each: [] for each in (*sorted(inner - {Path()}), Path())}
        for path in outdated:
            by_folder[next(each for each in path.relative_to(self.path).parents if each in by_folder)].append(path)
        with Changes() as changes:
            for name, own in by_folder.items():
                is_users = (self.path / name / SCENARIO).exists() and self.path / name / SCENARIO not in own
                Manifest(self.path / name).take_over(Manifest(source / name), own, [SCENARIO] * is_users, changes)
        self._discard_successor()
        for path in (self.path / name for name in by_folder):
            Manifest(path).remove_empty_subfolders()
            if not (path == self.path or (path / CHECKPOINT).exists()):
                remove([path / LOCK])
                remove_if_empty(path)

    def _discard_successor(self) -> None:
        if (path := self._successor.path).exists():
            remove([path / self.marker])  # What a crash leaves of the rest is then no result.
            with writing(path):
                shutil.rmtree(path)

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


def _run_files(journals: Iterable[str] = (ROUNDS,)) -> list[str]:
    return [*RELEASE_FILES, *RESULTS, *journals, SCENARIO, CHECKPOINT]


class RunFolder(Folder):
    kind, marker = "run", CHECKPOINT

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / CHECKPOINT).is_file()

    def read_checkpoint(self) -> Checkpoint:
        return Checkpoint.read(self.path / CHECKPOINT)

    def own_files(self) -> list[Path]:
        marks, manifest = self.read_checkpoint().content.journals, Manifest(self.path)
        journals = [
            name for name in (ROUNDS, TRACE) if name not in marks or not is_edited(self.path / name, marks[name])
        ]
        return [
            *report_files(manifest),
            *manifest.own([*RELEASE_FILES, *RESULTS, *journals, SCENARIO, ATTACK, VIOLATION]),
            *manifest.own_under(FEATURES),
            *manifest.own_under(REFERENCES),
            self.path / CHECKPOINT,
        ]

    def files_of_a_run(self) -> list[Path]:
        return [self.path / name for name in _run_files()]

    def require_run(self) -> None:
        if not self.current.has_checkpoint:
            raise InputError(f"{self.path} has no {CHECKPOINT}, so there is no run to resume.")

    @contextmanager
    def begin(self, first: Checkpoint, overwrite: bool) -> Iterator["RunFolder"]:
        """Yields the folder in which the run goes on from its first checkpoint."""
        # A user may have edited the folder's scenario and run that. It can stay as it is.
        kept = [] if self.scenario_differs_from(first.content.origin.scenario) else [SCENARIO]
        with self.beginning(overwrite, _run_files(first.content.journals), kept) as folder:
            folder.save(first)
            yield folder

    def save(self, checkpoint: Checkpoint) -> None:
        scenario = checkpoint.content.origin.scenario.encode()
        changing = dict.fromkeys([CHECKPOINT, *checkpoint.content.journals])
        Manifest(self.path).enter(changing | {SCENARIO: content_hash(SCENARIO, scenario)})
        write_atomically(self.path / CHECKPOINT, checkpoint.to_bytes())
        if not (self.path / SCENARIO).exists():
            write_atomically(self.path / SCENARIO, scenario)

    def load(self) -> Checkpoint:
        """Returns the checkpoint, once the folder's other files are seen to belong with it."""
        checkpoint = self.read_checkpoint()
        if self.scenario_differs_from(checkpoint.content.origin.scenario):
            raise InputError(
                f"{self.path / SCENARIO} was edited after the run began, and a run keeps its scenario. "
                "Undo the edit to resume, or run the file into a new folder."
            )
        if not checkpoint.is_finished:  # Otherwise `finish` also accepts a file that is what it would write.
            Manifest(self.path).require_room([*RELEASE_FILES, *RESULTS])
        return checkpoint

    def finish(self, simulation: Simulation, result: Result) -> None:
        saved = saved_tensors(result.model, simulation.scenario.saves_frozen)
        weights = {name: each for name, each in saved.items() if name not in simulation.learning.problem.personal}
        files = {
            **release_files(simulation, result._predictor.description, weights, result.privacy),
            MODEL: safetensors.torch.save(weights),
            DATA: json_bytes(result._predictor.description),
            LEDGER: to_json(simulation.ledger.by_client(result.privacy.unverified), indent=2) + b"\n",
            EXCHANGE: json_bytes(simulation.exchange.sample),
            **({TEST_CURVES: json_bytes(curves)} if (curves := result._metrics.curves) else {}),
            SUMMARY: json_bytes(result.summary),
        }
        manifest = Manifest(self.path)
        violation = manifest.own([VIOLATION])
        manifest.write(files, [*violation, *report_files(manifest)] if violation else ())

    def save_violation(self, violation: dict[str, Any]) -> None:
        manifest = Manifest(self.path)
        manifest.write({VIOLATION: json_bytes({"format": FORMAT} | violation)}, report_files(manifest))

    def store(self, files: Mapping[str, bytes]) -> None:
        """Takes in the files of a run that was advanced elsewhere. If the disk fills up, it can still be resumed."""
        if not self.has_checkpoint:
            refuse_to_replace(self.files_of_a_run(), own=())
        fixed = {
            name: content_hash(name, files[name]) for name in (SCENARIO, *RELEASE_FILES, *RESULTS) if name in files
        }
        (manifest := Manifest(self.path)).enter(dict.fromkeys([CHECKPOINT, ROUNDS]) | fixed)
        try:
            # A checkpoint must not cover more of a journal than is there.
            for name in (ROUNDS, CHECKPOINT, SCENARIO, *RELEASE_FILES, *reversed(RESULTS)):
                if name in files:
                    manifest.put(name, files[name])
        finally:
            if not self.has_checkpoint:
                remove([self.path / ROUNDS])

    def scenario_differs_from(self, text: str, leaving_out: Collection[str] = ()) -> bool:
        try:
            stored = (self.path / SCENARIO).read_text(encoding="utf-8-sig")
            return _settings_in(stored, leaving_out) != _settings_in(text, leaving_out)
        except FileNotFoundError:
            return False  # The next checkpoint writes it again.
        except (OSError, ValueError, RecursionError):
            return True


def _settings_in(scenario: str, leaving_out: Collection[str]) -> dict[str, Any]:
    """An empty table is the same as none."""
    return {name: keys for name, keys in without(tomllib.loads(scenario), set(leaving_out)).items() if keys != {}}


class PlannedRun(BaseModel):
    variant: str | None
    values: dict[str, Any]
    folder: RunName


class SweepPlan(BaseModel):
    """This is the content of sweep.json."""

    format: int = Field(ge=1)
    analysis: Analysis
    cells: list[PlannedRun] = Field(min_length=1)
    scenarios: dict[RunName, str]
    inputs: dict[str, str]
    """The SHA-256 of each file that a run has read, by the path under which the sweep began."""
    python_only: dict[str, str] = {}
    """A hash of each argument that must be passed again."""
    checkpoint_format: int = CHECKPOINT_FORMAT
    """The format in which its scenarios are meant."""


class SweepFolder(Folder):
    kind, marker = "sweep", SWEEP_PLAN

    def run_folder(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def read_plan(self) -> SweepPlan:
        path = self.path / SWEEP_PLAN
        content = read_json(path)
        if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > FORMAT:
            raise later_release_error(path)
        try:
            SweepPlan.model_validate(content)
            plan = SweepPlan.model_validate(migrated_plan(content, self.path))
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}"
            raise InputError(f"{path} is damaged, or is not the plan of a ddpsa sweep ({cause}).") from None
        if {cell.folder for cell in plan.cells} != plan.scenarios.keys():
            raise InputError(f"{path} is damaged: its cells and its scenarios name different runs.")
        return plan

    def write_plan(self, plan: SweepPlan) -> None:
        Manifest(self.path).enter({SWEEP_PLAN: None})
        write_json(self.path / SWEEP_PLAN, plan.model_dump())

    def own_files(self) -> list[Path]:
        runs = [self.run_folder(name) for name in self.read_plan().scenarios]
        of_runs = [path for run in runs if run.has_checkpoint for path in run.own_files()]
        manifest = Manifest(self.path)
        beside = [*report_files(manifest), *manifest.own(SWEEP_TABLES), *manifest.own_under(FEATURES)]
        return [*beside, *of_runs, self.path / SWEEP_PLAN]

    @contextmanager
    def begin(self, plan: SweepPlan, overwrite: bool) -> Iterator["SweepFolder"]:
        """Yields the folder in which the sweep goes on from its plan."""
        names = [*SWEEP_TABLES, *(f"{run}/{name}" for run in plan.scenarios for name in _run_files())]
        with self.beginning(overwrite, names) as folder:
            for lock in self.path.glob(f"runs/*/{LOCK}"):
                with RunFolder(lock.parent).locked():  # Refuses a run that is being resumed by itself.
                    pass
            folder.write_plan(plan)
            yield folder

    def require_room_for_tables(self) -> None:
        Manifest(self.path).require_room(SWEEP_TABLES)

    def finish(self, tables: Mapping[str, bytes]) -> None:
        if not self.is_read_only:
            Manifest(self.path).write(tables)
