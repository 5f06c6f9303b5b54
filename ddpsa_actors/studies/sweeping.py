"""Runs a grid into a sweep folder, and takes it up again where it stopped."""

import hashlib
import os
import threading
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Unpack

from ddpsa_actors.cluster import input_files
from ddpsa_actors.cluster.connection import ClusterArguments, dask_client
from ddpsa_actors.errors import InputError, Interrupted, WorkerError
from ddpsa_actors.scenario.grid import Analysis, Grid, label, load_grid
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.storage.files import WriteError, write_atomically, write_json, writing
from ddpsa_actors.storage.formats import FORMAT, GROUPS_TABLE, MANIFEST, RUNS_TABLE, SUMMARY
from ddpsa_actors.storage.history import read_json
from ddpsa_actors.storage.run_folder import RunFolder
from ddpsa_actors.studies import analysis, backends
from ddpsa_actors.studies.analysis import Json


class Execution(ClusterArguments, total=False):
    stop: threading.Event
    on_progress: Callable[[int, int], None]
    """Called with the runs that have ended, and their total."""


def sweep(
    scenario: Source | Grid, out: str | os.PathLike[str], *, overwrite: bool = False, **execution: Unpack[Execution]
) -> Json:
    """Runs the scenario's [sweep] into `out`, and returns what `ddpsa sweep --json` prints."""
    grid = scenario if isinstance(scenario, Grid) else load_grid(scenario)
    folder = RunFolder(Path(out))
    folder.require_free(overwrite, marker=MANIFEST)
    numbers: dict[str, int] = {}  # A key that is idle in some runs makes them one and the same.
    cells = []
    for cell in grid.cells:
        number = numbers.setdefault(cell.scenario.to_toml(), len(numbers) + 1)
        cells.append({"variant": cell.variant, "values": cell.values, "folder": f"runs/{number:04}"})
    manifest = {
        "format": FORMAT,
        "analysis": grid.analysis.model_dump(),
        "cells": cells,
        "scenarios": {f"runs/{number:04}": text for text, number in numbers.items()},
        "inputs": _fingerprints([cell.scenario for cell in grid.cells]),
    }
    with dask_client(execution) as client, folder.locked():
        folder.require_free(overwrite, marker=MANIFEST)
        _clear(folder.path)
        write_json(folder.path / MANIFEST, manifest)
        return _complete(folder, manifest, client, execution)


def resume_sweep(folder: str | os.PathLike[str], **execution: Unpack[Execution]) -> Json:
    """Keeps the finished runs, and does the others, the failed ones included."""
    path = Path(folder)
    manifest = read_json(path / MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{path / MANIFEST} is damaged, or comes from a later release.")
    if pending := _pending(path, manifest):
        for file, fingerprint in _fingerprints(list(pending.values())).items():
            if manifest["inputs"].get(file, fingerprint) != fingerprint:
                raise InputError(f"{file} has changed since the sweep began. Put it back, or start a new sweep.")
    with dask_client(execution) as client, RunFolder(path).locked():
        return _complete(RunFolder(path), manifest, client, execution)


def _complete(folder: RunFolder, manifest: Json, client: Any, execution: Execution) -> Json:
    pending, total = _pending(folder.path, manifest), len(manifest["scenarios"])
    stop, on_progress = execution.get("stop") or threading.Event(), execution.get("on_progress", lambda *_: None)
    errors: dict[Path, str | None] = {}
    try:
        on_progress(total - len(pending), total)
        for path, error in backends.on_dask(client, pending, stop) if client else backends.in_process(pending, stop):
            errors[path] = error
            on_progress(total - len(pending) + len(errors), total)
    except Interrupted:
        raise Interrupted(f"Stopped. Finished runs are kept. Go on with: {folder.resume_command}") from None
    except (WriteError, WorkerError) as error:
        raise type(error)(f"{error} Finish the whole sweep with: {folder.resume_command}") from error
    summary = _summarise(folder.path, manifest, errors)
    write_atomically(folder.path / RUNS_TABLE, analysis.runs_csv(summary["runs"]))
    write_atomically(folder.path / GROUPS_TABLE, analysis.groups_csv(summary["groups"]))
    write_json(folder.path / SUMMARY, summary)
    return summary


def _summarise(path: Path, manifest: Json, errors: Mapping[Path, str | None]) -> Json:
    settings, runs, failures = Analysis(**manifest["analysis"]), [], []
    for cell in manifest["cells"]:
        folder = path / cell["folder"]
        if error := errors.get(folder):
            run = {"error": error, "failures": [error], "metrics": {}}
        else:
            run = read_json(folder / SUMMARY)
            run["metrics"] = analysis.metrics_of(run, folder, settings) if run["rounds"]["completed"] else {}
        runs.append(cell | run)
        failures += [f"{label(cell['variant'], cell['values'])}: {each}" for each in run["failures"]]
    groups = analysis.groups_of(runs)
    analysis.mark_best(groups, settings.choose)
    found = {"runs": runs, "groups": groups, "failures": list(dict.fromkeys(failures))}
    return {"format": FORMAT, "analysis": manifest["analysis"], **found}


def _pending(path: Path, manifest: Json) -> dict[Path, Scenario]:
    return {
        path / name: load_scenario(tomllib.loads(text))
        for name, text in manifest["scenarios"].items()
        if not (path / name / SUMMARY).exists()
    }


def _fingerprints(scenarios: list[Scenario]) -> dict[str, str]:
    """Of the data and the named code. A module beside that code may well be an unrelated script."""
    files = {file for each in scenarios for file in input_files.input_files(each, with_neighbours=False)}
    return {
        name: hashlib.sha256(content).hexdigest() for name, content in input_files.pack(tuple(sorted(files))).items()
    }


def _clear(path: Path) -> None:
    """Removes an earlier sweep's own files."""
    with writing(path):
        for run in path.glob("runs/[0-9][0-9][0-9][0-9]*"):
            RunFolder(run).clear()
        for name in (SUMMARY, RUNS_TABLE, GROUPS_TABLE):
            (path / name).unlink(missing_ok=True)
