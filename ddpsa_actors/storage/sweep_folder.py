"""A sweep's folder, and the plan from which it can be finished."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from ddpsa_actors.errors import InputError
from ddpsa_actors.scenario.grid import Analysis
from ddpsa_actors.storage.feature_cache import cached_files
from ddpsa_actors.storage.files import (
    content_hash,
    is_json_with,
    read_json,
    refuse_to_replace,
    remove,
    remove_if_empty,
    with_hashes,
    write_atomically,
    write_json,
)
from ddpsa_actors.storage.folder import LOCK, Folder
from ddpsa_actors.storage.formats import (
    CHECKPOINT,
    FEATURES,
    FIGURES,
    FORMAT,
    GROUPS_TABLE,
    MANIFEST,
    RUNS_TABLE,
    SUMMARY,
)
from ddpsa_actors.storage.report_files import remove_report, report_files
from ddpsa_actors.storage.run_folder import RunFolder

RunName = Annotated[str, Field(pattern=r"^runs/[0-9]{4,5}$")]


class PlannedRun(BaseModel):
    variant: str | None
    values: dict[str, Any]
    folder: RunName


class Manifest(BaseModel):
    """The content of sweep.json."""

    format: int = Field(ge=1)
    analysis: Analysis
    cells: list[PlannedRun] = Field(min_length=1)
    scenarios: dict[RunName, str]
    inputs: dict[str, str]
    """The SHA-256 of each file that a run has read, by the path under which the sweep began."""
    python_only: dict[str, str] = {}
    """A hash of each argument that must be passed again."""
    tables: dict[str, str] | None = None
    """The hash of each file that the sweep's end wrote. None in the plans of release 75e2cd4."""


class SweepFolder(Folder):
    kind, marker = "sweep", MANIFEST

    def run_folder(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def read_manifest(self) -> Manifest:
        path = self.path / MANIFEST
        content = read_json(path)
        if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > FORMAT:
            raise InputError(f"{path} comes from a later release. Upgrade ddpsa-actors.")
        try:
            manifest = Manifest.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}"
            raise InputError(f"{path} is damaged, or is not the plan of a ddpsa sweep ({cause}).") from None
        if {cell.folder for cell in manifest.cells} != manifest.scenarios.keys():
            raise InputError(f"{path} is damaged: its cells and its scenarios name different runs.")
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / MANIFEST, manifest.model_dump())

    def own_files(self) -> list[Path]:
        runs = [self.run_folder(name) for name in self.read_manifest().scenarios]
        of_runs = [path for run in runs if run.has_checkpoint for path in (*report_files(run.path), *run.own_files())]
        return [*self._own_tables(), *of_runs, *cached_files(self.path), self.path / MANIFEST]

    def begin(self, manifest: Manifest, replaced: Sequence[Path]) -> None:
        of_runs = [path for name in manifest.scenarios for path in self.run_folder(name).files_of_a_run()]
        refuse_to_replace([*self._tables(), *of_runs], set(replaced))
        old_runs = [RunFolder(path.parent) for path in replaced if path.name == CHECKPOINT]
        for run in old_runs:
            with run.locked():  # Refuses a run that is being resumed by itself.
                pass
        remove_report(self.path)
        remove(path for path in replaced if path.name != MANIFEST)
        remove_if_empty(self.path / FEATURES)
        for run in old_runs:
            remove([run.path / LOCK])
            remove_if_empty(run.path / FIGURES)
            remove_if_empty(run.path / FEATURES)
            remove_if_empty(run.path)
        self.write_manifest(manifest)

    def require_room_for_tables(self) -> None:
        refuse_to_replace(self._tables(), self._own_tables())

    def finish(self, manifest: Manifest, tables: Mapping[str, bytes]) -> None:
        """The plan vouches for the tables before they are written."""
        self.require_room_for_tables()
        remove(self._own_tables())
        manifest.tables = {name: content_hash(name, content) for name, content in tables.items()}
        self.write_manifest(manifest)
        for name, content in tables.items():
            write_atomically(self.path / name, content)

    def _tables(self) -> list[Path]:
        return [self.path / name for name in (RUNS_TABLE, GROUPS_TABLE, SUMMARY)]

    def _own_tables(self) -> list[Path]:
        if (hashes := self.read_manifest().tables) is not None:
            return with_hashes(self.path, {path.name: hashes.get(path.name, "") for path in self._tables()})
        return self._tables() if is_json_with(self.path / SUMMARY, {"format", "analysis", "runs", "groups"}) else []
