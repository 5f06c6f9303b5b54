"""What is saved beside a folder's results: its report, and the findings of a probe, an audit or an attack."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ddpsa_actors.errors import InputError
from ddpsa_actors.paths import usable_path
from ddpsa_actors.storage.files import json_bytes
from ddpsa_actors.storage.formats import FIGURES, PROBE, RECOVERED, REPORT, TABLES
from ddpsa_actors.storage.manifest import Manifest


def write_report(folder: Path, page: bytes, files: Mapping[str, bytes]) -> Path:
    """Writes a report in place of the folder's earlier one. `files` is by path in the folder.

    A paper may use the earlier files of other formats. They stay, since a change of the results removes them all.
    """
    manifest, suffixes = Manifest(folder), {Path(name).suffix for name in (*files, REPORT)}
    manifest.write({**files, REPORT: page}, [path for path in report_files(manifest) if path.suffix in suffixes])
    return folder / REPORT


def remove_report(folder: Path) -> None:
    """Removes the report, for when the results that it shows are about to change."""
    manifest = Manifest(folder)
    manifest.remove(report_files(manifest))


def report_files(manifest: Manifest) -> list[Path]:
    return [*manifest.own_under(FIGURES), *manifest.own_under(TABLES), *manifest.own([REPORT])]


class FindingsFile:
    def __init__(self, folder: Path, name: str, overwrite: bool) -> None:
        """Refuses at once what it could not save later."""
        self._folder, self._name = usable_path(folder, "The folder"), name
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, not a folder.")
        Manifest(folder).require_room([name])
        if (folder / name).exists() and not overwrite:
            raise InputError(f"{folder / name} exists. Choose another --out, or replace it with --overwrite.")

    def save(self, summary: dict[str, Any], recovered_png: bytes | None = None) -> None:
        manifest = Manifest(self._folder)
        outdated = manifest.own([PROBE, RECOVERED] if self._name == PROBE else [self._name])
        files = {self._name: json_bytes(summary)} | ({RECOVERED: recovered_png} if recovered_png else {})
        manifest.write(files, [*report_files(manifest), *outdated] if outdated else ())
