"""A whole scenario: its tables, and the defaults that depend on other keys."""

import hashlib
import json
import tomllib
from typing import Annotated, Any, Self

import tomli_w
from pydantic import Field, model_validator

from ddpsa_actors.scenario import refusals, tables
from ddpsa_actors.scenario.ignored_keys import ignored_keys, without
from ddpsa_actors.scenario.modes import MECHANISMS, is_custom


class Scenario(tables.Table):
    """Everything that decides a run. Make one with `load_scenario`."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Every random draw derives from it."""
    data: tables.Data = tables.Data()
    model: tables.Model = tables.Model()
    federation: tables.Federation = tables.Federation()
    training: tables.Training = tables.Training()
    stopping: tables.Stopping = tables.Stopping()
    clipping: tables.Clipping
    privacy: tables.Privacy = tables.Privacy()
    sharing: tables.Sharing = tables.Sharing()
    network: tables.Network = tables.Network()
    devices: Annotated[list[tables.Device], Field(max_length=1000)] = Field(default_factory=list)
    faults: list[tables.Fault] = Field(default_factory=list)
    adversaries: list[tables.Adversary] = Field(default_factory=list)
    defences: tables.Defences = tables.Defences()
    actors: tables.Actors = tables.Actors()
    observe: tables.Observe = tables.Observe()
    coalitions: list[tables.Coalition] = Field(default_factory=list)
    probe: tables.Probe = tables.Probe()
    audit: tables.Audit = tables.Audit()
    sweep: dict[str, Any] = Field(default_factory=dict)
    """Dotted keys with lists of values, and named variants, for `ddpsa sweep`."""
    expect: dict[str, tables.Expectation] = Field(default_factory=dict)
    """Dotted paths into the summary, or under probe. and audit., each with what must hold there."""

    @model_validator(mode="after")
    def _refuse_meaningless(self) -> Self:
        refusals.refuse_meaningless(self)
        return self

    @property
    def servers(self) -> int:
        return 0 if self.sharing.scheme == "none" else self.federation.servers

    @property
    def clip_per(self) -> str:
        whole = (
            self.clipping.method in ("static", "normalize")
            or is_custom(self.clipping.method)
            or self.privacy.unit == "client"
        )
        return self.clipping.per or ("model" if whole else "layer")

    @property
    def clip_norm(self) -> str:
        mechanism = MECHANISMS.get(self.privacy.mechanism)
        return self.clipping.norm or (mechanism.norm if mechanism else "l1")

    @property
    def releases_per_round(self) -> int:
        """Under record-level privacy, each local step is one."""
        return self.training.local_steps if self.privacy.unit == "record" else 1

    @property
    def colluding_servers(self) -> int:
        return max(0, self.servers - 1) if self.privacy.colluding_servers is None else self.privacy.colluding_servers

    @property
    def device_names(self) -> list[str]:
        return [each.name or f"device-{number}" for number, each in enumerate(self.devices)]

    def cheaters(self, role: str | None = None) -> set[str]:
        return {name for each in self.adversaries if role in (None, each.role) for name in each.actors}

    def without_adversaries(self) -> "Scenario":
        return self.model_copy(update={"adversaries": []})

    @property
    def saves_frozen(self) -> bool:
        return self.model.save != "trainable"

    @property
    def stops_early(self) -> bool:
        return self.stopping.target is not None or self.stopping.patience is not None

    def min_clients(self, clients: int) -> int:
        if self.federation.min_clients is not None:
            return self.federation.min_clients
        return clients if self.privacy.noise == "distributed" else min(2, clients)

    def expectations(self, command: str) -> dict[str, tables.Expectation]:
        """Those that "run", "probe" or "audit" answers for."""

        def owner(path: str) -> str:
            head = path.partition(".")[0]
            return head if head in ("probe", "audit") else "run"

        return {path: each for path, each in self.expect.items() if owner(path) == command}

    def settings(self) -> dict[str, Any]:
        """The keys that were given, as a file would hold them."""
        return self.model_dump(exclude_unset=True, exclude_none=True)

    def fingerprint(self) -> str:
        """The same for scenarios that train alike, however they are watched."""
        watching = ("observe", "coalitions", "probe", "audit", "expect")
        training = {table: content for table, content in tomllib.loads(self.to_toml()).items() if table not in watching}
        return hashlib.sha256(json.dumps(training, sort_keys=True).encode()).hexdigest()[:16]

    def to_toml(self) -> str:
        """A file that spells out the defaults too, so that it means the same in every release."""
        settings = self.model_dump(exclude_none=True, exclude={"sweep"})
        settings["clipping"] |= {"per": self.clip_per, "norm": self.clip_norm}
        unused = set(ignored_keys(settings))
        if is_custom(self.privacy.mechanism) and self.clipping.norm is None:
            unused.add("clipping.norm")  # It is the class's.
        if self.federation.clients_per_round:
            unused.add("federation.client_rate")
        if self.privacy.unit == "record" and self.training.local_steps == 1:
            unused.add("training.local_steps")
        if self.stopping.patience is None:
            unused.add("stopping.min_improvement")
        if not self.stops_early:
            unused.add("stopping.metric")
        kept = without(settings, unused)
        return tomli_w.dumps({table: content for table, content in kept.items() if content not in ({}, [])})


def file_schema() -> dict[str, Any]:
    """The JSON Schema of a file. One that extends another may leave out what it inherits."""
    schema = Scenario.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A file or bundled name to inherit from."}
    del schema["required"], schema["$defs"]["Clipping"]["required"]
    complete = {"required": ["clipping"], "properties": {"clipping": {"required": ["method"]}}}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | schema | {"anyOf": [{"required": ["extends"]}, complete]}
