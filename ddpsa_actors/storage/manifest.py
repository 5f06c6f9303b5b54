"""A folder's manifest lists the files that ddpsa wrote, and so may replace. Reports and findings go through it."""

import codecs
import os
import re
from collections.abc import Collection, Container, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ddpsa_actors.errors import InputError
from ddpsa_actors.paths import usable_path
from ddpsa_actors.storage.files import (
    FEATURES,
    FIGURES,
    FORMAT,
    MANIFEST,
    PROBE,
    RECOVERED,
    REFERENCES,
    RELEASE,
    REPORT,
    TABLES,
    Changes,
    chunks_of,
    content_hash,
    hash_as_written,
    json_bytes,
    later_release_error,
    read_json,
    refuse_to_replace,
    remove,
    remove_if_empty,
    write_atomically,
    write_json,
    writing,
)
from ddpsa_actors.storage.journals import LINE_START
from ddpsa_actors.storage.migrations.manifests import manifest_from_marks

_SUBFOLDERS = FIGURES, TABLES, FEATURES, REFERENCES, RELEASE
# No name may lead out of the folder, since the manifest decides what is removed.
_NAME = re.compile(rf"(({'|'.join(_SUBFOLDERS)})/)?[^./\\:][^/\\:]*")


class Manifest:
    """It maps each name to the hash of its content, or to None for a file that changes as a run goes.

    A name is entered before its file is written, so a crash never leaves a file of ours unaccounted for.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / MANIFEST
        self._is_saved = os.path.lexists(self._path)
        self._hashes = self._read() if self._is_saved else manifest_from_marks(folder)

    def own(self, names: Iterable[str]) -> list[Path]:
        """Returns those of the files that are there as ddpsa wrote them."""
        return [self._folder / name for name in names if name in self._hashes and self.is_there_unchanged(name)]

    def own_under(self, subfolder: str) -> list[Path]:
        return self.own(sorted(name for name in self._hashes if PurePosixPath(name).parent.name == subfolder))

    def is_there_unchanged(self, name: str) -> bool:
        """Says whether the file exists, and nothing in the manifest speaks against it."""
        path = self._folder / name
        if (expected := self._hashes.get(name)) is not None:
            return hash_as_written(path) == expected
        return _is_journal(path) if path.suffix == ".jsonl" else path.is_file()

    def require_room(self, names: Collection[str]) -> None:
        refuse_to_replace([self._folder / name for name in names], self.own(names))

    def enter(self, hashes: Mapping[str, str | None]) -> None:
        if not (self._is_saved and hashes.items() <= self._hashes.items()):
            self._hashes |= hashes
            self._save()

    def write(self, files: Mapping[str, bytes], outdated: Iterable[Path] = ()) -> None:
        """Writes the files in order and removes `outdated`. If any of that cannot be done, it changes nothing."""
        hashes, outdated = {name: content_hash(name, content) for name, content in files.items()}, list(outdated)
        self.require_room([name for name in files if hash_as_written(self._folder / name) != hashes[name]])
        with Changes() as changes:
            self._change(changes, hashes, files, outdated)
        self.remove_empty_subfolders()

    def take_over(self, other: "Manifest", outdated: Collection[Path], kept: Container[str], changes: Changes) -> None:
        """Adds to `changes` that copies of another folder's files, but for `kept`, take the place of `outdated`."""
        paths = {name: path for name in other._hashes if (path := other._folder / name).exists() and name not in kept}
        self.require_room([name for name in paths if self._folder / name not in outdated])
        hashes = {name: other._hashes[name] for name in paths}
        self._change(changes, hashes, {name: chunks_of(path) for name, path in paths.items()}, outdated)

    def _change(
        self,
        changes: Changes,
        hashes: Mapping[str, str | None],
        files: Mapping[str, bytes | Iterable[bytes]],
        outdated: Collection[Path],
    ) -> None:
        gone = set(outdated)
        left = {name: each for name, each in self._hashes.items() if self._folder / name not in gone} | dict(hashes)
        changes.remove([*outdated, self._path])
        if left:
            changes.write(self._path, json_bytes({"format": FORMAT, "files": left}))
        for name, content in files.items():
            changes.write(self._folder / name, content)

    def remove_empty_subfolders(self) -> None:
        for name in _SUBFOLDERS:
            remove_if_empty(self._folder / name)

    def put(self, name: str, content: bytes) -> None:
        """Writes a file that has been entered."""
        path = self._folder / name
        with writing(path.parent):
            path.parent.mkdir(exist_ok=True)
        write_atomically(path, content)

    def remove(self, paths: Iterable[Path]) -> None:
        """Removes files of this folder that are ours, with their entries and any subfolder that they leave empty."""
        if not (paths := list(paths)):
            return
        self.enter({})  # In an older folder, one of these files may be all that vouches for the others.
        remove(paths)
        self.remove_empty_subfolders()
        self._hashes = {name: each for name, each in self._hashes.items() if os.path.lexists(self._folder / name)}
        self._save()

    def _save(self) -> None:
        if self._hashes:
            with writing(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
            write_json(self._path, {"format": FORMAT, "files": self._hashes})
        else:
            remove([self._path])
        self._is_saved = bool(self._hashes)

    def _read(self) -> dict[str, str | None]:
        advice = "Restore it from a copy, or remove it: ddpsa then treats the results in that folder as yours."
        try:
            content = read_json(self._path)
        except InputError as error:
            raise InputError(f"{error}. {advice}") from None
        match content:
            case {"format": int(format)} if format > FORMAT:
                raise later_release_error(self._path)
            case {"files": dict(hashes)} if all(map(_NAME.fullmatch, hashes)):
                return hashes
        raise InputError(f"{self._path} is damaged. {advice}")


def _is_journal(path: Path) -> bool:
    """Says whether it begins as each of our lines does, however much of it is left."""
    try:
        with path.open("rb") as file:
            return LINE_START.startswith(file.read(64).removeprefix(codecs.BOM_UTF8).lstrip()[: len(LINE_START)])
    except OSError:
        return False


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
    """This is the file in which a probe, an audit or an attack saves what it found."""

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
