"""A draft is a scenario's keys, merged layer by layer and not yet checked, with a record of who set each of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from ddpsa_actors.scenario.defaults import NO_CALLER, Caller, table_defaults
from ddpsa_actors.scenario.ignored_keys import given, ignored_keys, is_client_level, with_keys, without
from ddpsa_actors.scenario.modes import MECHANISMS, NONE, OPTION_TABLES, names_a_class
from ddpsa_actors.scenario.refusals import BUDGET_KEYS, COHORT_KEYS
from ddpsa_actors.scenario.user_code import load_reference

Settings = dict[str, Any]
NORM, STEPS = "clipping.norm", "training.local_steps"


class SetBy(Enum):
    BASE = auto()
    """Later layers may leave the key without effect, and it is then dropped."""
    CHOICE = auto()
    """Someone wrote it beside the modes that are in force, so it is a mistake if they ignore it."""
    CLIENT_LEVEL_BASE = auto()
    """These local steps were free. With records as the unit they would cost privacy, so they are then dropped."""
    REPLACED_MECHANISM = auto()
    """A baseline without noise clips in the norm of the mechanism that it replaced, so that only the noise differs."""


@dataclass(frozen=True)
class Draft:
    settings: Settings = field(default_factory=dict)
    set_by: Mapping[str, SetBy] = field(default_factory=dict)
    caller: Caller = NO_CALLER

    @property
    def with_defaults(self) -> Settings:
        return with_keys(self.settings, table_defaults(self.settings, self.caller).values)

    def changed(self, changes: Settings, by: SetBy = SetBy.BASE) -> "Draft":
        draft = self.with_steps_for_clients() if is_client_level(self.settings) else self
        draft = draft._with_norm_for(given(changes, "privacy.mechanism"))
        return replace(draft, settings=merged(draft.settings, changes)).marked(keys_in(changes), by)

    def marked(self, keys: set[str], by: SetBy) -> "Draft":
        return replace(self, set_by={**self.set_by, **dict.fromkeys(keys, by)})

    def with_steps_for_clients(self) -> "Draft":
        return self.marked({STEPS}, SetBy.CLIENT_LEVEL_BASE) if given(self.settings, STEPS) is not None else self

    def idle_keys(self) -> dict[str, str]:
        """Maps each key that has no effect to the reason."""
        if self.set_by.get(STEPS) is not SetBy.CLIENT_LEVEL_BASE or is_client_level(self.settings):
            return ignored_keys(self.with_defaults)
        reason = f'{STEPS} has no effect when privacy.unit is "record" and it was set for client-level privacy.'
        return {STEPS: reason} | ignored_keys(without(self.with_defaults, {STEPS}))

    def without(self, keys: set[str]) -> "Draft":
        return Draft(
            without(self.settings, keys), {key: by for key, by in self.set_by.items() if key not in keys}, self.caller
        )

    def _with_norm_for(self, mechanism: Any) -> "Draft":
        if mechanism != NONE:
            return self.without({NORM}) if mechanism and self.set_by.get(NORM) is SetBy.REPLACED_MECHANISM else self
        has_no_norm = isinstance(self.settings.get("clipping"), dict) and given(self.settings, NORM) is None
        if has_no_norm and _is_scaled_to_l2(given(self.with_defaults, "privacy.mechanism")):
            return self.changed({"clipping": {"norm": "l2"}}, SetBy.REPLACED_MECHANISM)
        return self


def _is_scaled_to_l2(mechanism: Any) -> bool:
    if names_a_class(mechanism):
        return getattr(load_reference(mechanism, "privacy.mechanism"), "order", None) == 2
    return any(name == mechanism and mode.norm == "l2" for name, mode in MECHANISMS.items())


def keys_in(settings: Settings) -> set[str]:
    return {f"{table}.{key}" for table, keys in settings.items() if isinstance(keys, dict) for key in keys}


def merged(base: Settings, changes: Settings) -> Settings:
    """Tables merge key by key, and so do options. Other values, `faults` too, are replaced."""
    for rivals in (BUDGET_KEYS, COHORT_KEYS):
        if any(given(changes, key) is not None for key in rivals):
            base = without(base, set(rivals))
    if (given(base, "data.scale"), given(changes, "data.scale")) == ("bounds", "standard"):
        base = without(base, {"data.bounds"})  # They belong to the scaling that is replaced, and maybe to other data.
    result = dict(base)
    for name, content in changes.items():
        both_tables = isinstance(content, dict) and isinstance(base.get(name), dict)
        is_cleared = name in ("stopping", "expect", "sweep") and content == {}
        result[name] = base[name] | content if both_tables and not is_cleared else content
    for dotted in OPTION_TABLES:
        old, new, (table, key) = given(base, dotted), given(changes, dotted), dotted.split(".")
        if isinstance(old, dict) and isinstance(new, dict) and new:
            result[table][key] = old | new
    return result
