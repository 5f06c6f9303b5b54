"""The scenario and the objects that a call from Python asks for."""

from collections.abc import Collection, Mapping
from typing import Any

from ddpsa_actors.learning.supplied import StudyArguments, Supplied
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.scenario.schema import Scenario


def scenario_and_supplied(
    source: Source, arguments: Mapping[str, Any], known: Collection[str] = StudyArguments.__optional_keys__
) -> tuple[Scenario, Supplied]:
    supplied = Supplied.among(arguments, known)
    return load_scenario(source, {**(arguments.get("overrides") or {}), **supplied.implied_keys()}), supplied
