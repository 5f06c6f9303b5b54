"""A release is what may be published of a run, with its card. No part of it has read a row but through noise."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import safetensors.numpy
import safetensors.torch
from torch import Tensor

from ddpsa_actors.learning.data.labels import indices
from ddpsa_actors.learning.survey.metrics import regression
from ddpsa_actors.learning.survey.survey import MARGIN
from ddpsa_actors.privacy.accounting import most_true_positives
from ddpsa_actors.privacy.statement import PrivacyStatement, rounded_up
from ddpsa_actors.scenario.draft import DATA_PATH_KEYS
from ddpsa_actors.scenario.modes import METRIC_RANGES
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.surveying import Sums
from ddpsa_actors.storage.files import CARD, FEATURES_FILE, FORMAT, MODEL, RELEASE, SUMS, html_templates, json_bytes
from ddpsa_actors.storage.saved_model import CODE_KEYS, OWN_MODEL, code_in

Json = dict[str, Any]
_FALSE_POSITIVES = 0.01
_MOST_CATEGORIES_SHOWN = 12
_UNITS = {"record": ("row", "rows"), "person": ("person", "people"), "client": ("site", "sites")}
_MODELS = {
    "linear": "a linear model",
    "additive": "an additive model",
    "mlp": "a neural network",
    "cnn": "a convolutional network",
}
_METRICS = {"auc": "AUC", "accuracy": "Accuracy", "mae": "Mean absolute error", "r2": "R²"}


@dataclass(frozen=True)
class Release:
    scenario: Scenario
    needs: Sequence[str]
    description: Mapping[str, Any]
    """How records become features: the public schema, and what the statistics found."""
    weights: dict[str, Tensor]
    privacy: PrivacyStatement
    statistics: Sums
    evaluation: Sums

    def files(self) -> dict[str, bytes]:
        """Returns each file by its path in the run folder."""
        features = self._features()
        files = {
            MODEL: safetensors.torch.save(self.weights),
            FEATURES_FILE: json_bytes(features),
            SUMS: self._sums(),
            CARD: _card_of(self, features).encode(errors="replace"),
        }
        return {f"{RELEASE}/{name}": content for name, content in files.items()}

    def _features(self) -> dict[str, Any]:
        scenario, classes = self.scenario, self.description["classes"]
        settings = {
            "seed": scenario.seed,
            "data": scenario.data.model_dump(
                exclude={key.removeprefix("data.") for key in DATA_PATH_KEYS}, exclude_none=True
            ),
            "model": scenario.model.model_dump(exclude=set(CODE_KEYS.values())),
        }
        description = {key: _without_types(value) for key, value in self.description.items() if key != "clients"}
        description["y"]["dtype"] = "int64" if classes else "float64"
        if OWN_MODEL in self.needs and classes == indices(len(classes)):
            description["classes"] = []  # The model has its own number of outputs, and one row may set this one.
        return {"format": FORMAT, **description, "needs": list(self.needs), "settings": settings}

    def _sums(self) -> bytes:
        phases = self.statistics, self.evaluation
        arrays = {f"{each.phase.name}/{round}": noisy for each in phases for round, noisy in each.noisy.items()}
        keys = "phase", "round", "status", "clients", "noise"
        records = [{key: record[key] for key in keys} for each in phases for record in each.records]
        return safetensors.numpy.save(arrays, {"sums": json.dumps(records)})


def _without_types(form: Any) -> Any:
    """One fraction among whole numbers may have set the type of a record."""
    if not isinstance(form, dict):
        return form
    return {key: _without_types(each) for key, each in form.items() if key != "dtype"}


def release_files(
    simulation: Simulation, description: Json, weights: dict[str, Tensor], privacy: PrivacyStatement
) -> dict[str, bytes]:
    """Returns the files of a finished run's release, or none if it may not be published."""
    scenario, statistics, evaluation = simulation.scenario, simulation.statistics, simulation.evaluation
    if not (statistics and evaluation and privacy.publishable):
        return {}
    needs = code_in(scenario, simulation.learning.supplied)
    return Release(scenario, needs, description, weights, privacy, statistics, evaluation).files()


def _card_of(release: Release, features: Json) -> str:
    scenario, statistics, evaluation = release.scenario, release.statistics, release.evaluation
    privacy = asdict(release.privacy)
    most = most_true_positives(_FALSE_POSITIVES, privacy["epsilon"], privacy["delta"])
    unit, units = _UNITS[privacy["unit"]]
    counted = units + " (each counted once at every site that has them)" * (scenario.privacy.sites_per_person > 1)
    metrics = _metrics_in(evaluation.findings, scenario.data.has_classes)
    return (
        html_templates(__package__)
        .get_template("card.html")
        .render(
            data=scenario.data,
            features=features,
            model="the author's own model" if OWN_MODEL in release.needs else _MODELS[scenario.model.kind],
            is_personal="personal" in features,
            sites=statistics.clients,
            unit=unit,
            units=units,
            sites_per_person=scenario.privacy.sites_per_person,
            is_by_client=unit == "site",
            epsilon=rounded_up(privacy["epsilon"]),
            delta=f"{privacy['delta']:g}",
            most_found=f"{math.ceil(most * 1000) / 10:g}%",
            trust=_trust(scenario, privacy["against"]),
            spent=", ".join(f"{share:.0%} for {phase}" for phase, share in privacy["spent"].items()),
            trained_on=_count_in(statistics, counted),
            tested_on=_count_in(evaluation, counted),
            cohort=list(_cohort(scenario, features, statistics.findings)),
            metrics=[(_METRICS[name], _metric(name, metrics[name])) for name in _METRICS if name in metrics],
            largest_error=metrics.get("largest_error") and f"{metrics['largest_error']:.3g}",
            lacks_sites={each.phase.name: _lacks_sites(each) for each in (statistics, evaluation)},
            no_metrics=evaluation.failure,
        )
    )


def _trust(scenario: Scenario, observer: str) -> str:
    """Returns what must be true of the parties, for an epsilon that holds against that observer."""
    servers, clients = scenario.servers, scenario.privacy.colluding_clients
    hidden = f"fewer than {scenario.servers_needed} of the {servers} servers colluded"
    return {
        "all_servers": "Nobody but the site that holds a row, which added all the noise itself.",
        "models": "The coordinator, which saw each sum before it added the noise.",
        "colluding_servers": f"That at most {scenario.colluding_servers} of the {servers} servers colluded, since "
        "they added the noise.",
        "parameter_server_with_clients": f"That {hidden if servers else 'the coordinator followed the protocol'}, and "
        f"that at most {clients:,} of the sites gave away the noise that it added.",
    }[observer]


def _with_margin(value: float, margin: float) -> str:
    """Both end at the margin's second digit."""
    places = 1 - math.floor(math.log10(margin)) if 0 < margin < math.inf else 3
    return " ± ".join(f"{round(each, places) + 0.0:,.{min(max(places, 0), 15)}f}" for each in (value, margin))


def _percent(share: float, margin: float) -> str:
    return f"{100 * share:.0f}% ± {math.ceil(100 * margin)}" if margin < 0.5 else "unknown"


def _count_in(sums: Sums, units: str) -> str | None:
    """Nothing is known of the sites that a sum lacks."""
    if not (completed := [each for each in sums.records if each["round"] in sums.noisy]):
        return None
    if not _lacks_sites(sums):
        return f"{_with_margin(max(0, sums.findings['count']), sums.findings['margin'])} {units}"
    widest = max(completed, key=lambda each: each["clients"])
    count = _with_margin(max(0, sums.noisy[widest["round"]][0]), MARGIN * widest["noise"])
    reached = "" if widest["clients"] == sums.clients else f" at the {widest['clients']:,} sites that answered"
    return f"{count} {units}{reached}"


def _lacks_sites(sums: Sums) -> bool:
    return any(each["clients"] < sums.clients for each in sums.records if each["round"] in sums.noisy)


def _cohort(scenario: Scenario, features: Json, findings: Json) -> Iterator[tuple[str, str, str]]:
    """Yields each column's name, what is known of it, and how often it is missing."""
    target = {"name": scenario.data.target, "levels": features["classes"]}
    columns = [*features["columns"], target] if features["columns"] else []
    for column, found in zip(columns, findings["variables"], strict=False):
        may_lack = scenario.data.fills_missing and column is not target
        missing = _percent(found["missing"], found["missing_margin"]) if may_lack else ""
        yield column["name"], _categories(column, found) if "shares" in found else _numbers(found), missing


def _numbers(found: Json) -> str:
    if not found["range"] or found["mean_margin"] is None:
        return "unknown"
    low, high = (float(f"{each:.{2 + _digits_shared(*found['range'])}g}") for each in found["range"])
    mean = _with_margin(found["mean"], found["mean_margin"])
    return f"mean {mean}, of values limited to between {low:,.12g} and {high:,.12g}"


def _digits_shared(low: float, high: float) -> int:
    return max(0, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low))))


def _categories(column: Json, found: Json) -> str:
    if found["is_lost"] or found["margin"] >= 0.5:
        return "unknown"
    shares = sorted(zip(found["shares"], column["levels"] or found["kept"], strict=True), key=lambda each: -each[0])
    is_unnamed, shown = "buckets" in column, shares[:_MOST_CATEGORIES_SHOWN]
    listed = ", ".join(f"{share:.0%}" if is_unnamed else f"{level}: {share:.0%}" for share, level in shown)
    if len(shares) > len(shown):
        listed += f" and {len(shares) - len(shown):,} more"
    return f"{'unnamed categories of ' if is_unnamed else ''}{listed} (each ± {math.ceil(100 * found['margin'])})"


def _metrics_in(findings: Json, has_classes: bool) -> Json:
    """Too few test rows leave every metric unknown."""
    metrics = findings["variables"][0] if has_classes else regression(*findings["variables"])
    return metrics if (findings["count"] or 0) > 2 * (findings["margin"] or 0) else dict.fromkeys(metrics)


def _metric(name: str, found: Json | None) -> str:
    low, high = METRIC_RANGES[name]
    if found is None or (name != "mae" and found["margin"] >= 0.5 * max(1, -found["value"])):
        return "unknown: the noise hides it"
    return _with_margin(min(max(found["value"], low), high), found["margin"])
