"""Reads a stored scenario so that it means what it meant to the release that wrote it."""

import logging
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.mechanisms.built_in import Skellam
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.scenario.loading import load_scenario, parse_toml
from ddpsa_actors.scenario.modes import SCHEMES, TABLES, TRAINING_ROWS
from ddpsa_actors.scenario.schema import Scenario, unchecked_copy
from ddpsa_actors.simulation.assembly.privacy import guarantee_for
from ddpsa_actors.storage.files import CHECKPOINT_FORMAT, SCENARIO, SUMMARY

_EARLIER_DATA = {"source": "synthetic", "task": "regression", "missing": "refuse", "partition": "iid", "scale": "none"}


def stored_scenario(text: str, chosen: Mapping[str, Any] | None = None) -> Scenario:
    """Up to format 5 a run covered its training rows. `as_begun` honours the key that format 3 had for Skellam."""
    settings = parse_toml(text)
    if "covers" not in settings.get("privacy", {}):
        settings["privacy"] = {"covers": TRAINING_ROWS, "mechanism": "laplace"} | settings.get("privacy", {})
        settings["data"] = _EARLIER_DATA | settings.get("data", {})
        if (scheme := SCHEMES.get(settings.get("sharing", {}).get("scheme"))) and "sharing.dropouts" in scheme.reads:
            settings["sharing"].setdefault("dropouts", 0.05)
        if settings["data"]["source"] in TABLES or "class_weights" in settings["data"]:
            settings["data"]["as_in_format_3"] = True
    settings["privacy"].pop("amplification", None)
    scenario = load_scenario(settings)
    scenario._provenance = scenario.provenance._replace(chosen=chosen or scenario.provenance.chosen)
    return scenario


def as_begun(scenario: Scenario, text: str, first_format: int, clients: int) -> Scenario:
    """Returns the scenario with the noise that its run began with. `text` is what that run stored.

    Up to format 2, and in format 3 on request, sampled Skellam noise was calibrated by the bound for any noise.
    """
    if first_format > 3 or not (scenario.privacy.mechanism == Skellam.name and scenario.privacy.epsilon_total):
        return scenario
    if first_format == 3 and tomllib.loads(text)["privacy"].get("amplification") != "generic":
        return scenario
    guarantee = guarantee_for(scenario, clients)
    assert isinstance(guarantee.mechanism, Skellam)
    release = replace(guarantee, mechanism=replace(guarantee.mechanism, _is_symmetric=False)).release
    assert release is not None
    noise = {"privacy.epsilon_total": None, "privacy.noise_multiplier": release.noise_per_sensitivity}
    return unchecked_copy(scenario, noise)


def migrated_plan(plan: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The runs of a sweep that have not begun get today's spelling, and the noise of those that have."""
    first_format = plan.get("checkpoint_format", 2 if plan.get("has_generic_amplification", True) else 3)
    if first_format >= CHECKPOINT_FORMAT:
        return plan
    scenarios = dict(plan["scenarios"])
    for name, text in scenarios.items():
        with suppress(ValueError, InputError):  # Damage is reported by whoever needs that scenario.
            if _has_begun_as(folder / name, text):
                continue
            scenario = stored_scenario(text)
            begun = as_begun(scenario, text, first_format, scenario.federation.clients)
            # Cohorts that take turns make the noise depend on the number of sites, which only the data would tell.
            if begun is not scenario and scenario.data.has_sites and scenario.federation.cohorts == "cyclic":
                log(logging.WARNING, f"{folder / name} had not begun, and will get less noise for the same epsilon.")
                begun = scenario
            scenarios[name] = begun.to_toml()
    kept = {key: value for key, value in plan.items() if key != "has_generic_amplification"}
    return kept | {"scenarios": scenarios, "checkpoint_format": CHECKPOINT_FORMAT}


def _has_begun_as(run: Path, text: str) -> bool:
    return (run / SCENARIO).exists() and parse_toml((run / SCENARIO).read_text("utf-8-sig")) == parse_toml(text)


def hashes_in(files: dict[str, Any], folder: Path) -> set[str]:
    """Returns the scenarios' hashes in a folder's JSON files. Up to format 5, a scenario had another hash than now."""
    hashes = {each["scenario_hash"] for each in files.values() if "scenario_hash" in each}
    if len(hashes) > 1 and SUMMARY in files and (folder / SCENARIO).exists():
        with suppress(InputError, ValueError, KeyError):
            own = stored_scenario((folder / SCENARIO).read_text("utf-8-sig")).fingerprint()
            return hashes - {files[SUMMARY]["scenario_hash"]} | {own}
    return hashes
