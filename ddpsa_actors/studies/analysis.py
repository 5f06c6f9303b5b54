"""From finished runs to metrics over seeds, the best settings with the epsilon of their tuning, and a tidy table."""

import json
import math
import statistics
import tomllib
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.supplied import NOTHING, Metric
from ddpsa_actors.privacy.accounting import Release, composed_epsilon
from ddpsa_actors.scenario.grid import Analysis
from ddpsa_actors.scenario.modes import BUILT_IN_METRICS, SECRET
from ddpsa_actors.simulation.assembly.arguments import is_lower_better
from ddpsa_actors.simulation.assembly.privacy import guarantee_for
from ddpsa_actors.simulation.budget import planned_ledger
from ddpsa_actors.storage.checkpoint import Checkpoint
from ddpsa_actors.storage.files import CHECKPOINT, DATA, csv_bytes, read_json
from ddpsa_actors.storage.folders import SweepFolder, SweepPlan
from ddpsa_actors.storage.journals import Diagnostics, records_in
from ddpsa_actors.storage.migrations.scenarios import as_begun, stored_scenario

Json = dict[str, Any]
_KEYS_THAT_MOVE_NO_ROW = {"scale", "bounds", "class_weights"}


class _Spent(NamedTuple):
    releases: list[tuple[Release, float]]
    delta: float
    delta_set_aside: float
    observer: Hashable
    records: str
    """A hash of each client's prepared records."""
    split: str
    """All that decides which rows train, and where."""


class _DoNotCompose(Exception):
    pass


def add_epsilons_with_tuning(summary: Json, folder: SweepFolder, plan: SweepPlan) -> None:
    """Gives each group that is marked as best its `epsilon_with_tuning`, or None and the reason."""
    choose = plan.analysis.choose
    rival_runs = grouped(summary["runs"], without=["seed", *choose])
    for groups, runs in zip(grouped(summary["groups"], without=choose), rival_runs, strict=True):
        for best in (each for each in groups if each["best"]):
            try:
                epsilon, delta = _composed(list({run["folder"]: run for run in runs}.values()), folder, plan)
                best |= {"epsilon_with_tuning": epsilon, "delta_with_tuning": delta, "why_no_epsilon_with_tuning": None}
            except _DoNotCompose as why:
                best |= {"epsilon_with_tuning": None, "delta_with_tuning": None, "why_no_epsilon_with_tuning": str(why)}


def _composed(runs: list[Json], folder: SweepFolder, plan: SweepPlan) -> tuple[float, float]:
    _require(all("privacy" in run for run in runs), "one of the runs failed, so what it spent is unknown")
    statements = [run["privacy"] for run in runs]
    _require(all(each["guaranteed"] for each in statements), "one of the runs has no guaranteed epsilon")
    _require(
        all(each.get("randomness") == SECRET for each in statements),
        'one of the runs takes its noise from the seed, and runs compose only with privacy.randomness = "secret"',
    )
    _require(len({each["unit"] for each in statements}) == 1, "the runs protect different units")
    spent = [_spent_by(run, folder) for run in runs]
    _require(len({each.observer for each in spent}) == 1, "the runs' epsilons hold against different observers")
    _require(
        len({each.records for each in spent}) == 1 or len({each.split for each in spent}) == 1,
        "the runs differ in their training rows or their partition. Another seed is another split, and the "
        "choice reads its validation rows without noise",
    )
    delta = max(each.delta for each in spent)
    left = delta - sum(each.delta_set_aside for each in spent)
    _require(left > 0 or not delta, "the runs' norm proofs use up delta")
    return composed_epsilon([release for each in spent for release in each.releases], left), delta


def _spent_by(run: Json, folder: SweepFolder) -> _Spent:
    path, privacy = folder.run_folder(run["folder"]).path, run["privacy"]
    try:
        origin, sites = Checkpoint.read(path / CHECKPOINT).content.origin, read_json(path / DATA)["clients"]
        scenario = stored_scenario(origin.scenario)
        clients = len(sites) or scenario.federation.clients
        scenario = as_begun(scenario, origin.scenario, origin.first_format, clients)
        guarantee = guarantee_for(scenario, clients, phases=tuple(origin.phases))
    except InputError:
        raise _DoNotCompose("the files of one of the runs cannot be read") from None
    insiders, ledger = guarantee.insiders_of(guarantee.against), planned_ledger(scenario, NOTHING, guarantee, False)
    releases = ledger.releases_against(insiders, [*ledger.rounds_charged()[:-1], privacy["rounds_charged"]])
    assert releases is not None
    relies_on_masks = guarantee.trust.masking is not None and insiders.parameter_server
    split = scenario.seed, scenario.data.model_dump(exclude=_KEYS_THAT_MOVE_NO_ROW), clients, scenario.privacy.covers
    return _Spent(
        releases,
        privacy["delta"],
        privacy["delta"] - guarantee.delta,
        (guarantee.against, insiders, relies_on_masks, frozenset(scenario.cheaters())),
        origin.fingerprints["input data"],
        repr(split),
    )


def _require(condition: bool, why_not: str) -> None:
    if not condition:
        raise _DoNotCompose(why_not)


_TO_TARGET = "rounds_to_target", "seconds_to_target", "bytes_to_target"


class Target(NamedTuple):
    metric: str
    value: float
    is_lower_better: bool

    def is_met_in(self, record: Json) -> bool:
        found = (record["validation"] or {}).get(self.metric)
        return found is not None and (found <= self.value if self.is_lower_better else found >= self.value)


def target_of(analysis: Analysis, scenario: str, own: Mapping[str, Metric]) -> Target | None:
    """Returns the sweep's, or else the loss that counts as converged, or else the one at which the run stops."""
    stopping = tomllib.loads(scenario).get("stopping", {})
    offers = (
        (analysis.target_metric, analysis.target),
        ("loss", analysis.converged_loss),
        (stopping.get("metric"), stopping.get("target")),
    )
    return next((Target(name, value, is_lower_better(name, own)) for name, value in offers if value is not None), None)


def _over_rounds(records: Iterable[Json], analysis: Analysis, target: Target | None) -> dict[str, float | None]:
    found: dict[str, float | None] = {} if analysis.converged_loss is None else {"converged_round": None}
    found |= dict.fromkeys(f"validation_loss_at_{round}" for round in analysis.loss_at)
    to_target: dict[str, float | None] = dict.fromkeys(_TO_TARGET if target else ())
    diagnostics, sent, lengths = Diagnostics(), 0, {"clipping_bias": array("d"), "noise": array("d")}
    for record in records:
        round, loss = record["round"], (record["validation"] or {}).get("loss")
        sent += record["traffic"]["bytes"]
        if analysis.converged_loss and loss is not None and loss <= analysis.converged_loss:
            found["converged_round"] = found["converged_round"] or round
        if round in analysis.loss_at:
            found[f"validation_loss_at_{round}"] = loss
        if target and to_target["rounds_to_target"] is None and target.is_met_in(record):
            to_target = dict(zip(_TO_TARGET, (round, record["virtual_seconds"], sent), strict=True))
        of_round = diagnostics.of(record)
        for key, series in lengths.items():
            series.append(of_round[key])
    means = {key: _finite(np.nanmean(each)) if np.isfinite(each).any() else None for key, each in lengths.items()}
    return found | means | to_target


def _of_devices(summary: Json) -> dict[str, float | None]:
    if "devices" not in summary:
        return {}
    return {
        "virtual_seconds": summary["timing"]["virtual_seconds"],
        **{f"seconds_in_{phase}": time for phase, time in summary["seconds_by_phase"].items()},
        **{f"left_out_of_{name}": each["left_out"] / each["invited"] for name, each in summary["devices"].items()},
    }


def metrics_of(summary: Json, folder: Path, analysis: Analysis, target: Target | None) -> dict[str, float | None]:
    privacy, links = summary["privacy"], summary["traffic"]["bytes_by_link"]
    metrics = {
        f"{split}_{name}": value for split in ("validation", "test") for name, value in (summary[split] or {}).items()
    }
    metrics |= _over_rounds(records_in(folder, summary), analysis, target) | _of_devices(summary)
    return metrics | {
        "rounds_completed": summary["rounds"]["completed"],
        "epsilon": privacy["epsilon"] if privacy["guaranteed"] else None,
        **({"epsilon_unverified": privacy["epsilon"]} if privacy.get("unverified") else {}),
        "nominal_epsilon_not_guaranteed": privacy["nominal_epsilon"] if privacy["epsilon"] is None else None,
        "delta": privacy["delta"],
        "values_per_client_round": summary["traffic"]["values_per_client_round"],
        "bytes": summary["traffic"]["bytes"],
        "bytes_uploaded": sum(count for link, count in links.items() if link.startswith("client>")),
        "seconds_per_round": summary["timing"]["seconds_per_round"],
    }


def over_seeds(runs: list[Json], own: Mapping[str, Metric]) -> list[Json]:
    """Runs that differ only in their seed."""
    groups = []
    for members in grouped(runs, without=["seed"]):
        distinct = list({run["folder"]: run for run in members}.values())
        names = dict.fromkeys(name for run in distinct for name in run["metrics"])
        groups.append(
            {
                "variant": distinct[0]["variant"],
                "values": {key: value for key, value in distinct[0]["values"].items() if key != "seed"},
                "folders": [run["folder"] for run in distinct if run["metrics"]],
                "runs": len(distinct),
                "metrics": {
                    name: _spread(_sign_of(name, own), [run["metrics"].get(name) for run in distinct]) for name in names
                },
            }
        )
    return groups


def mark_best(groups: list[Json], settings: Analysis, own: Mapping[str, Metric]) -> None:
    """Among groups that differ only in the keys to choose, marks the one with the best median validation metric."""
    name, keys = f"validation_{settings.choose_by}", settings.choose

    def badness(group: Json) -> float:
        median = group["metrics"].get(name, {}).get("median")
        return math.inf if median is None else _sign_of(name, own) * median

    for rivals in grouped(groups, without=keys):
        winner = min(rivals, key=badness)
        for group in rivals:
            group["best"] = group is winner and math.isfinite(badness(winner)) if keys else None


def _sign_of(name: str, own: Mapping[str, Metric]) -> int:
    """Returns 1 where less is better, and -1 where more is."""
    metric = name.partition("_")[2]
    is_quality = name.startswith(("validation_", "test_")) and metric in (*BUILT_IN_METRICS, *own)
    return -1 if name == "rounds_completed" or (is_quality and not is_lower_better(metric, own)) else 1


def run_records(runs: list[Json]) -> list[Json]:
    return [
        {"folder": run["folder"], "variant": run["variant"], **run["values"], **run["metrics"]}
        | {"digest": run.get("digest"), "error": run.get("error")}
        for run in runs
    ]


def runs_csv(runs: list[Json]) -> bytes:
    return _csv(run_records(runs))


def groups_csv(groups: list[Json]) -> bytes:
    return _csv(
        {"variant": group["variant"], **group["values"], "best": group["best"], "runs": group["runs"], "metric": name}
        | spread
        for group in groups
        for name, spread in group["metrics"].items()
    )


def grouped(items: list[Json], without: list[str]) -> Iterable[list[Json]]:
    alike = defaultdict(list)
    for item in items:
        values = {key: value for key, value in item["values"].items() if key not in without}
        alike[json.dumps([item["variant"], values])].append(item)
    return alike.values()


def _spread(sign: int, values: list[float | None]) -> Json:
    """The mean and its 95% t-interval are over the runs that have the metric. The median counts the rest as worst."""
    known = [value for value in values if value is not None]
    worst = sign * math.inf
    median = statistics.median([worst if value is None else value for value in values])
    mean = statistics.mean(known) if known else None
    low = high = None
    if mean is not None and len(known) > 1:
        margin = stdtrit(len(known) - 1, 0.975) * statistics.stdev(known) / math.sqrt(len(known))
        low, high = _finite(mean - margin), _finite(mean + margin)
    return {
        "count": len(known),
        "mean": mean,
        "median": _finite(median),
        "low": low,
        "high": high,
        "max": max(known, default=None),
    }


def _finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def _csv(records: Iterable[Mapping[str, Any]]) -> bytes:
    rows = list(records)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return csv_bytes(columns, (map(row.get, columns) for row in rows))


def privacy_notes(runs: list[Json]) -> list[str]:
    """Returns what must be known before the models of several runs are published."""
    statements = [run["privacy"] for run in runs if "privacy" in run and run["privacy"]["noise"]]
    if not any(each.get("randomness") != SECRET for each in statements):
        return []
    return [
        "These runs do not compose: those with one seed draw the same noise, which two of their models can cancel, and "
        'each epsilon holds only against those who do not know the seed. Set privacy.randomness = "secret" to publish.'
    ]
