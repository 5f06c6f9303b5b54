"""A whole scenario: its tables, and the defaults that depend on other keys."""

import hashlib
import json
from typing import Any, Self

import tomli_w
from pydantic import model_validator

from ddpsa_actors.scenario.ignored_keys import ignored_keys, without
from ddpsa_actors.scenario.modes import is_custom
from ddpsa_actors.scenario.refusals import refuse_meaningless
from ddpsa_actors.scenario.tables import AllTables


class Scenario(AllTables):
    """A scenario holds everything that decides a run, checked and frozen. Make one with `load_scenario`.

    Each table of the file is an attribute, as in `scenario.training.rounds`.
    """

    @model_validator(mode="after")
    def _refuse_meaningless(self) -> Self:
        refuse_meaningless(self)
        return self

    def without_adversaries(self) -> "Scenario":
        """Returns the same scenario with every party honest."""
        return self.model_copy(update={"adversaries": []})

    def fingerprint(self) -> str:
        """Returns a short hash that is the same for scenarios that train alike, however they are watched."""
        watching = {"observe", "coalitions", "probe", "audit", "expect"}
        training = {table: content for table, content in self._spelled_out().items() if table not in watching}
        return hashlib.sha256(json.dumps(training, sort_keys=True).encode()).hexdigest()[:16]

    def to_toml(self) -> str:
        """Returns a file that spells out the defaults too, so that it means the same in every release."""
        return tomli_w.dumps(self._spelled_out())

    def _spelled_out(self) -> dict[str, Any]:
        """Returns every key that has an effect."""
        settings = self.model_dump(exclude_none=True, exclude={"sweep"})
        settings["clipping"] |= {"per": self.clip_per, "norm": self.clip_norm}
        for table in ("faults", "adversaries"):
            settings[table] = [
                each.model_dump(exclude_none=True, exclude=each.idle_keys | ({"from_round"} if each.rounds else set()))
                for each in getattr(self, table)
            ]
        is_idle = {
            "clipping.norm": is_custom(self.privacy.mechanism) and self.clipping.norm is None,  # It is the class's.
            "federation.client_rate": self.federation.clients_per_round,
            "stopping.min_improvement": self.stopping.patience is None,
            "stopping.metric": not self.stops_early,
        }
        kept = without(settings, {*ignored_keys(settings), *filter(is_idle.get, is_idle)})
        return {table: content for table, content in kept.items() if content not in ({}, [])}


def file_schema() -> dict[str, Any]:
    """Returns the JSON Schema of a file. One that extends another may leave out what it inherits."""
    schema = Scenario.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A file or bundled name to inherit from."}
    del schema["required"], schema["$defs"]["Clipping"]["required"]
    complete = {"required": ["clipping"], "properties": {"clipping": {"required": ["method"]}}}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | schema | {"anyOf": [{"required": ["extends"]}, complete]}
