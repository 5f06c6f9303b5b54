"""A whole scenario: its tables, and the defaults that depend on other keys."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import tomli_w
from pydantic import PrivateAttr, model_validator

from ddpsa_actors.scenario.draft import NO_CALLER, TASK, Caller
from ddpsa_actors.scenario.ignored_keys import ignored_keys, with_keys, without
from ddpsa_actors.scenario.modes import is_custom
from ddpsa_actors.scenario.refusals import refuse_meaningless
from ddpsa_actors.scenario.tables import AllTables


class Provenance(NamedTuple):
    """This says which of a scenario's keys nobody wrote."""

    implied: frozenset[str] = frozenset()
    """They follow from other keys, and follow anew if those change."""
    chosen: Mapping[str, Any] = {}
    """What the rule for tables chose, with None for what awaits the statistics."""
    lacks_task: bool = False
    """Whether the table has yet to show its task."""
    caller: Caller = NO_CALLER


class Scenario(AllTables):
    """A scenario holds everything that decides a run, checked and frozen. Make one with `load_scenario`.

    Each table of the file is an attribute, as in `scenario.training.rounds`.
    """

    _provenance: Provenance = PrivateAttr(Provenance())

    @property
    def provenance(self) -> Provenance:
        """Returns which keys nobody wrote."""
        return self._provenance

    def with_chosen(self, chosen: Mapping[str, Any]) -> "Scenario":
        """Returns the scenario with the values that a run chose for the keys that it leaves out."""
        if not (own := {key: chosen[key] for key in self.provenance.chosen if key in chosen}):
            return self
        settled = unchecked_copy(self, own)
        settled._provenance = self.provenance._replace(implied=frozenset(), chosen=own)
        return settled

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
        written = without(self._spelled_out(), set(self.provenance.chosen))
        training = {table: content for table, content in written.items() if content != {} and table not in watching}
        return hashlib.sha256(json.dumps(training, sort_keys=True).encode()).hexdigest()[:16]

    def to_toml(self) -> str:
        """Returns a file that spells out the defaults too, so that it means the same in every release.

        Keys that a run has yet to choose stay out.
        """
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
            "federation.client_rate": self.federation.clients_per_round or self.federation.buffer,
            "stopping.min_improvement": self.stopping.patience is None,
            "stopping.metric": not self.stops_early,
        }
        chosen = self.provenance.chosen
        is_idle |= {TASK: self.provenance.lacks_task} | dict.fromkeys(chosen, None in chosen.values())
        kept = without(settings, {*ignored_keys(settings), *filter(is_idle.get, is_idle)})
        return {table: content for table, content in kept.items() if content not in ({}, [])}


def unchecked_copy(scenario: Scenario, values: Mapping[str, Any]) -> Scenario:
    """Returns the scenario with new values for these dotted keys. No rule is checked, and no default follows anew."""
    tables = {table: getattr(scenario, table).model_copy(update=keys) for table, keys in with_keys({}, values).items()}
    return scenario.model_copy(update=tables)


def file_schema() -> dict[str, Any]:
    """Returns the JSON Schema of a file. One that extends another may leave out what it inherits."""
    schema = Scenario.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A file or bundled name to inherit from."}
    del schema["required"], schema["$defs"]["Clipping"]["required"]
    complete = {"required": ["clipping"], "properties": {"clipping": {"required": ["method"]}}}
    table = {"required": ["data"], "properties": {"data": {"required": ["target"]}}}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | schema | {"anyOf": [{"required": ["extends"]}, complete, table]}
