"""The findings of a probe or an audit, which may be saved in any folder."""

import json
from pathlib import Path
from typing import Any

from ddpsa_actors.errors import InputError
from ddpsa_actors.paths import usable_path
from ddpsa_actors.storage.files import (
    is_json_with,
    read_json,
    refuse_to_replace,
    remove,
    write_atomically,
    write_json,
    writing,
)
from ddpsa_actors.storage.formats import RECOVERED
from ddpsa_actors.storage.report_files import remove_report

_OWN_KEYS = {"format", "scenario_hash", "confidence", "failures"}


class FindingsFile:
    def __init__(self, folder: Path, name: str, overwrite: bool) -> None:
        """Refuses at once what it could not save later."""
        self._folder, self._path = usable_path(folder, "The folder"), folder / name
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, not a folder.")
        refuse_to_replace([self._path], self._own_files())
        if self._path.exists() and not overwrite:
            raise InputError(f"{self._path} exists. Choose another --out, or replace it with --overwrite.")

    def save(self, summary: dict[str, Any], recovered_png: bytes | None = None) -> None:
        own, picture = self._own_files(), self._folder / RECOVERED
        refuse_to_replace([self._path, picture] if recovered_png else [self._path], own)
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        if own:
            remove_report(self._folder)
        remove(path for path in own if path != self._path)
        write_json(self._path, summary)
        if recovered_png:
            write_atomically(picture, recovered_png)

    def _own_files(self) -> list[Path]:
        if not is_json_with(self._path, _OWN_KEYS):
            return []
        has_inverted = '"inversion": {' in json.dumps(read_json(self._path))
        return [self._path] + [self._folder / RECOVERED] * has_inverted
