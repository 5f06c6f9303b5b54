"""Runs a grid into a sweep folder, and takes it up again where it stopped."""

import os
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, Unpack

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.cluster.connection import ClusterArguments, dask_client
from ddpsa_actors.errors import InputError, Interrupted, WorkerError, describe
from ddpsa_actors.keywords import takes
from ddpsa_actors.learning.data.from_python import is_client_list
from ddpsa_actors.learning.supplied import NOTHING, Metric, StudyArguments, Supplied, SuppliedArguments
from ddpsa_actors.presenting import Presentable
from ddpsa_actors.runtime.observer import notebook_bar
from ddpsa_actors.scenario.grid import Analysis, Cell, Grid, label, load_grid, swept_keys
from ddpsa_actors.scenario.ignored_keys import given
from ddpsa_actors.scenario.loading import MODE_KEYS, Source, load_scenario, parse_toml
from ddpsa_actors.scenario.modes import CUSTOM
from ddpsa_actors.scenario.named_files import named_paths
from ddpsa_actors.scenario.refusals import refuse_unfit_federation
from ddpsa_actors.simulation.assembly.arguments import (
    caller_with,
    custom_metrics,
    has_custom_model,
    implied_beside,
    overrides_among,
    require_metric,
)
from ddpsa_actors.simulation.assembly.data import has_custom_inputs, split_for
from ddpsa_actors.simulation.assembly.mechanisms import claims_epsilon
from ddpsa_actors.simulation.budget import checked_without_training
from ddpsa_actors.simulation.preparation import prepare_learning
from ddpsa_actors.simulation.summary import RUINED
from ddpsa_actors.storage.feature_cache import FeatureCache
from ddpsa_actors.storage.files import FORMAT, GROUPS_TABLE, RUNS_TABLE, SUMMARY, WriteError, json_bytes, read_json
from ddpsa_actors.storage.fingerprints import argument_hashes
from ddpsa_actors.storage.folders import PlannedRun, SweepFolder, SweepPlan
from ddpsa_actors.storage.journals import Curves, curves_in
from ddpsa_actors.storage.manifest import remove_report
from ddpsa_actors.storage.runs import Attachments
from ddpsa_actors.studies import analysis
from ddpsa_actors.studies.analysis import Json, grouped, run_record
from ddpsa_actors.studies.runs import Ended, InputChanged, InputWatch, PendingRun, in_process, pending_runs
from ddpsa_actors.studies.tuning import add_epsilons_with_tuning


class SweepResult(Presentable, dict[str, Any]):
    """This is the dict that `ddpsa sweep --json` prints: its "runs", and their "groups" over seeds."""

    _view_name = "SweepView"

    def __init__(
        self, summary: Any = (), scenarios: Mapping[str, str] | None = None, folder: Path | None = None
    ) -> None:
        super().__init__(summary)
        self.folder = folder
        self._scenarios, self._curves = scenarios or {}, dict[str, Curves]()

    def __repr__(self) -> str:
        try:
            return super().__repr__()
        except (LookupError, TypeError, ValueError):  # Its owner has changed it, as a dict may be.
            return dict.__repr__(self)

    def _without_folder(self) -> "SweepResult":
        """Reads all that the plots need from the folder, which is about to go."""
        runs = {run["folder"]: run for run in self["runs"]}
        for group in (each for each in self["groups"] if each["folders"]):
            self._curves_of([runs[name] for name in group["folders"]])
        self.folder = None
        return self

    def _curves_of(self, runs: Sequence[Json]) -> Curves:
        key = " ".join(run["folder"] for run in runs)
        if key not in self._curves and self.folder:
            self._curves[key] = curves_in(self.folder, runs)
        return self._curves[key]

    def _records(self) -> list[Json]:
        """A sweep that chooses also says which runs won, and what that cost."""
        records = {id(run): run_record(run) for run in self["runs"]}
        for group, runs in zip(self["groups"], grouped(self["runs"], without=["seed"]), strict=True):
            for run in runs if group["best"] is not None else ():
                records[id(run)] |= {"best": group["best"], "epsilon_with_tuning": group.get("epsilon_with_tuning")}
        return list(records.values())


class Execution(ClusterArguments, SuppliedArguments, total=False):
    actors: Cast
    stop: threading.Event
    on_progress: Callable[[int, int], None]


class SweepArguments(Execution, StudyArguments, total=False):
    pass


@takes(SweepArguments)
def sweep(
    scenario: Source | Grid,
    out: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    **arguments: Unpack[SweepArguments],
) -> SweepResult:
    """Runs every setting of the scenario's [sweep], and returns a `SweepResult`, which is a dict.

    With `out`, it writes a sweep folder, which `overwrite` lets replace an earlier sweep. Without, it leaves no file
    behind, so the trained models are not kept and it cannot be resumed.
    """
    supplied = Supplied.among(arguments, SweepArguments.__optional_keys__)
    grid = scenario if isinstance(scenario, Grid) else grid_with(scenario, overrides_among(arguments), supplied)
    if out is not None:
        return _sweep_into(SweepFolder(out), overwrite, grid, supplied, arguments)
    with tempfile.TemporaryDirectory(prefix="ddpsa-") as scratch:
        try:
            return _sweep_into(SweepFolder(scratch), False, grid, supplied, arguments)._without_folder()
        except (Interrupted, WriteError, WorkerError, InputChanged) as error:  # Each advises to resume the folder.
            cause = str(error.__cause__ or "The sweep was stopped, or one of its files changed.")
            raise type(error)(f"{cause} Nothing is kept. A sweep with out= can be resumed.") from None


def _sweep_into(
    folder: SweepFolder, overwrite: bool, grid: Grid, supplied: Supplied, execution: Execution
) -> SweepResult:
    for cell in grid.cells:
        own = custom_metrics(cell.scenario, supplied)
        require_metric(grid.analysis.choose_by, "sweep.choose_by", cell.scenario, own)
        require_metric(grid.analysis.target_metric, "sweep.target_metric", cell.scenario, own)
    _refuse_replaced_keys(grid, supplied)
    plan = _plan_of(grid)
    folder.require_free(overwrite)
    supplied = supplied.read(max(cell.scenario.training.memory_gb for cell in grid.cells))
    _check_every_run(grid, supplied)
    plan.python_only = argument_hashes(supplied, execution.get("actors"))
    with dask_client(execution) as client, folder.begin(plan, overwrite) as begun:
        return _complete(begun, plan, client, execution, supplied)


@takes(Execution)
def resume_sweep(folder: str | os.PathLike[str], **execution: Unpack[Execution]) -> SweepResult:
    """Does the runs of a sweep folder that are not finished, the failed ones included, and returns its `SweepResult`.

    It also opens a finished sweep. Pass again whatever `sweep` was given from Python, such as the model and the data.
    """
    sweep_folder = SweepFolder(folder)
    plan = sweep_folder.current.read_plan()  # Before a cluster is started for it.
    begun_with, supplied = plan.python_only, Supplied.among(execution, Execution.__optional_keys__)
    if supplied.names():
        supplied = supplied.read(max(parse_toml(text)["training"]["memory_gb"] for text in plan.scenarios.values()))
    passed = argument_hashes(supplied, execution.get("actors"))
    if passed.keys() != begun_with.keys():
        arguments = "".join(f", {name}=..." for name in begun_with)
        raise InputError(
            f"Resume this sweep as it was started: ddpsa_actors.studies.resume_sweep({str(folder)!r}{arguments})."
        )
    if other := [name for name in passed if passed[name] != begun_with[name]]:
        raise InputError(f"{other[0]} is not what the sweep in {folder} began with. Pass that, or start a new sweep.")
    with dask_client(execution) as client, sweep_folder.continuing() as current:
        current.require_room_for_tables()
        return _complete(current, current.read_plan(), client, execution, supplied)


def grid_with(source: Source, overrides: Mapping[str, Any], supplied: Supplied = NOTHING) -> Grid:
    """A sweep over mechanisms, rules, compressors or optimizers runs the caller's own where it says "custom"."""
    implied = implied_beside(source, overrides, supplied)
    swept = swept_keys(source, overrides) & implied.keys() & set(MODE_KEYS)
    changes = {**overrides, **{key: value for key, value in implied.items() if key not in swept}}
    grid = load_grid(source, changes, caller_with(supplied))
    for key in swept:
        if all(given(cell.scenario.settings(), key) != CUSTOM for cell in grid.cells):
            raise InputError(
                f'The sweep sets {key}, so say which runs take the one from Python: list it there as "{CUSTOM}".'
            )
    return grid


def _refuse_replaced_keys(grid: Grid, supplied: Supplied) -> None:
    replaced: dict[str, tuple[str, ...]] = {
        "model": ("model.kind", "model.hidden", "model.factory"),
        "data": ("data.path", "data.samples"),
    }
    if is_client_list(supplied.data):
        replaced["data"] += ("data.partition",)
    swept = {key for cell in grid.cells for key in cell.values}
    for name in supplied.names():
        if idle := swept.intersection(replaced.get(name, ())):
            raise InputError(f"sweep: {min(idle)} has no effect, because {name}= replaces it.")


def _check_every_run(grid: Grid, supplied: Supplied) -> None:
    """Runs that differ only in their seed are checked once, and the data and the model once for all that share them."""
    cells = {cell.scenario.model_copy(update={"seed": 0}).to_toml(): cell for cell in grid.cells}

    def data_of(cell: Cell) -> str:
        own, privacy = cell.scenario, cell.scenario.privacy
        reading = has_custom_inputs(own, supplied), claims_epsilon(own, supplied)
        return repr((own.data, own.federation.clients, *reading, privacy.covers, privacy.unit))

    any_files_are_there = any(each.files() for cell in cells.values() for each in named_paths(cell.scenario))
    for _, sharing_data in groupby(sorted(cells.values(), key=data_of), data_of):
        split, tried = None, set()
        for cell in sharing_data:
            scenario = cell.scenario
            if not all(each.files() for each in named_paths(scenario) if not each.is_code) and any_files_are_there:
                continue  # Its run fails by itself, and `resume` takes it up once the file has come.
            try:
                split = split or split_for(scenario, supplied)
                refuse_unfit_federation(scenario, len(split.sizes))
                checked_without_training(scenario, supplied, split)
                terms = repr((scenario.model, claims_epsilon(scenario, supplied)))
                if has_custom_model(scenario, supplied) and not scenario.model.features and terms not in tried:
                    prepare_learning(load_scenario(scenario, {"training.device": "cpu"}), supplied)
                    tried.add(terms)
            except InputError as error:
                raise InputError(f"In the run with {label(cell.variant, cell.values)}: {error}") from None


def _plan_of(grid: Grid) -> SweepPlan:
    names: dict[str, str] = {}  # A key that some runs ignore makes them one and the same.
    cells = []
    for cell in grid.cells:
        name = names.setdefault(cell.scenario.to_toml(), f"runs/{len(names) + 1:04}")
        cells.append(PlannedRun(variant=cell.variant, values=cell.values, folder=name))
    scenarios = {name: text for text, name in names.items()}
    return SweepPlan(format=FORMAT, analysis=grid.analysis, cells=cells, scenarios=scenarios, inputs={})


def _complete(
    folder: SweepFolder, plan: SweepPlan, client: Any, execution: Execution, supplied: Supplied
) -> SweepResult:
    pending, total, watch = pending_runs(folder, plan), len(plan.scenarios), InputWatch(folder, plan)
    stop, on_progress = execution.get("stop") or threading.Event(), execution.get("on_progress") or _shown_progress()
    shared = Attachments(
        supplied,
        actors=execution.get("actors"),
        cache=FeatureCache(folder.path).open(),
        is_chosen=bool(plan.analysis.choose),
    )
    watch.require_unchanged(pending)
    if pending:
        remove_report(folder.path)
    errors: dict[Path, str | None] = {}
    try:
        on_progress(total - len(pending), total)
        with closing(_ending(pending, shared, watch, client, stop)) as ending:
            for path, error in ending:
                errors[path] = error
                on_progress(total - len(pending) + len(errors), total)
    except Interrupted:
        raise Interrupted(f"Stopped. What was done is kept. Go on with: {folder.resume_command}") from None
    except (WriteError, WorkerError) as error:
        raise type(error)(f"{error} Finish the whole sweep with: {folder.resume_command}") from error
    summary = _summarise(folder.path, plan, errors, shared.supplied.metrics or {})
    add_epsilons_with_tuning(summary, folder, plan.analysis.choose)
    tables = {RUNS_TABLE: analysis.runs_csv(summary["runs"]), GROUPS_TABLE: analysis.groups_csv(summary["groups"])}
    folder.finish(tables | {SUMMARY: json_bytes(summary)})
    return SweepResult(summary, plan.scenarios, folder.home.absolute())


def _shown_progress() -> Callable[[int, int], None]:
    bar = notebook_bar("Runs")
    return lambda ended, total: bar(completed=ended, total=total) if bar else None


def _ending(
    pending: list[PendingRun], shared: Attachments, watch: InputWatch, client: Any, stop: threading.Event
) -> Ended:
    if client is None:
        return in_process(pending, shared, watch, stop)
    from ddpsa_actors.studies.remote_runs import on_dask  # It needs Dask, which is an extra.

    return on_dask(client, pending, shared, watch, stop)


def _summarise(path: Path, plan: SweepPlan, errors: Mapping[Path, str | None], own: Mapping[str, Metric]) -> Json:
    settings, runs, failures = plan.analysis, [], []
    for cell in (each.model_dump() for each in plan.cells):
        folder = path / cell["folder"]
        if error := errors.get(folder):
            run = {"error": error, "failures": [error], "metrics": {}}
        else:
            run = _with_metrics(folder, settings, analysis.target_of(settings, plan.scenarios[cell["folder"]], own))
        runs.append(cell | run)
        own_failures = (each for each in run["failures"] if not each.startswith(RUINED))  # A sweep looks for those.
        failures += [f"{label(cell['variant'], cell['values'])}: {each}" for each in own_failures]
    groups = analysis.over_seeds(runs, own)
    analysis.mark_best(groups, settings, own)
    found = {"runs": runs, "groups": groups, "failures": list(dict.fromkeys(failures))}
    return {"format": FORMAT, "analysis": settings.model_dump(), **found, "notes": analysis.privacy_notes(runs)}


def _with_metrics(folder: Path, settings: Analysis, target: analysis.Target | None) -> Json:
    run = read_json(folder / SUMMARY)
    try:
        metrics = analysis.metrics_of(run, folder, settings, target) if run["rounds"]["completed"] else {}
        return run | {"metrics": metrics}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder} holds files that ddpsa did not write this way ({describe(error)}).") from None
