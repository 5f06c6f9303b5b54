"""A draft is a scenario's keys before they are checked, with who set each, and the defaults that follow from them."""

import glob
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from ddpsa_actors.errors import InputError
from ddpsa_actors.paths import matching_files, usable_path
from ddpsa_actors.scenario import catalog
from ddpsa_actors.scenario.choosing import Choices, before_statistics
from ddpsa_actors.scenario.ignored_keys import STEPS, given, ignored_keys, is_client_level, with_keys, without
from ddpsa_actors.scenario.modes import (
    ALL_ROWS,
    METRICS_BY_TASK,
    NONE,
    OPTION_TABLES,
    SECRET,
    SOURCE_BY_SUFFIX,
    TABLES,
    TRAINING_ROWS,
    PythonData,
    names_a_class,
    norm_of,
)
from ddpsa_actors.scenario.refusals import RIVAL_KEYS
from ddpsa_actors.scenario.user_code import load_reference

Settings = dict[str, Any]
DATA_PATH_KEYS = "data.path", "data.test_path", "data.validation_path"
CODE_KEYS = "model.factory", "model.loss", "model.features"
TASK, NORM = "data.task", "clipping.norm"
_SIGNS_OF_CLASSES = "data.labels", "data.positive", "data.class_weights"
_READ_VALIDATION = {"choose", "choose_by", "converged_loss", "target", "target_metric", "loss_at"}
"""These keys of [sweep] read the validation split."""


class Caller(NamedTuple):
    """This is what the defaults must know of a call from Python."""

    data: PythonData | None = None
    has_model: bool = False
    """Whether it brings a model or a loss."""
    task_of: Callable[[Any], str | None] | None = None
    """From a scenario, it reads the table and returns its task, or None if that cannot be read."""


NO_CALLER = Caller()


class Defaults(NamedTuple):
    of_tables: Choices
    """How the table is read, and how it is protected."""
    chosen: Choices
    """How a built-in model trains on it."""

    @property
    def values(self) -> Choices:
        return {key: value for key, value in (self.of_tables | self.chosen).items() if value is not None}


def privacy_defaults(settings: Mapping[str, Any], caller: Caller, has_seed: bool) -> dict[str, str]:
    """Returns the defaults of privacy.randomness and privacy.covers, where the settings leave them out.

    The user's own data gets secret noise unless there is a seed. All its rows are covered if it is a table, or if the
    noise is secret.
    """
    privacy, is_own = settings.get("privacy", {}), _is_own(settings, caller)
    defaults = {"randomness": SECRET} if is_own and not has_seed else {}
    is_secret = (defaults | privacy).get("randomness") == SECRET
    defaults["covers"] = ALL_ROWS if is_own and (_is_table(settings, caller) or is_secret) else TRAINING_ROWS
    return {key: value for key, value in defaults.items() if key not in privacy}


def table_defaults(settings: Mapping[str, Any], caller: Caller) -> Defaults:
    """Returns what the keys that are left out become for the user's own table. A task of None is still to be read."""
    files = _files_in(given(settings, "data.path")) if _may_be_own_table(settings, caller) else []
    found: Choices = {}
    if files and given(settings, "data.source") is None:
        found["data.source"] = SOURCE_BY_SUFFIX.get(files[0].suffix.lower(), "csv")
    if given(settings, "data.person_column") and given(settings, "privacy.unit") is None:
        found["privacy.unit"] = "person"
    if not (_is_own(settings, caller) and _is_table(with_keys(settings, found), caller)):
        return Defaults(found, {})
    covers_all_rows = given(settings, "privacy.covers") in (None, ALL_ROWS)
    is_built_in = not (caller.has_model or any(given(settings, key) for key in CODE_KEYS))
    found |= {TASK: _evident_task(settings), "privacy.mechanism": _mechanism_for(settings)}
    if partition := _partition_for(settings, files):
        found["data.partition"] = partition
    if covers_all_rows:  # Otherwise held-out rows would be read without noise.
        found["data.scale"] = "standard"
    if covers_all_rows and is_built_in:  # The indicators of filled cells would change the width of a user's model.
        found["data.missing"] = "fill"
    is_chosen = is_built_in and covers_all_rows and given(settings, "model.kind") != "cnn"
    if is_chosen and not (settings.get("clipping") or _reads_validation(settings)):
        found["data.split"] = [0.8, 0.0, 0.2]
    found = {key: value for key, value in found.items() if given(settings, key) is None}
    return Defaults(found, before_statistics(with_keys(settings, found)) if is_chosen else {})


def _is_own(settings: Mapping[str, Any], caller: Caller) -> bool:
    paths = [path for key in DATA_PATH_KEYS if (path := given(settings, key))]
    is_from_python = bool(caller.data) or given(settings, "data.source") == "dataframe"
    return is_from_python or not all(map(catalog.is_bundled_data, paths))


def _is_table(settings: Mapping[str, Any], caller: Caller) -> bool:
    return caller.data is not PythonData.OTHER and given(settings, "data.source") in tuple(TABLES)


def _may_be_own_table(settings: Mapping[str, Any], caller: Caller) -> bool:
    return caller.data in (None, PythonData.HELD_OUT) and given(settings, "data.source") in (None, *TABLES)


def _files_in(patterns: Any) -> list[Path]:
    """A pattern that matches nothing yet is taken to stand for several files."""
    files = []
    for pattern in (each for each in (patterns if isinstance(patterns, list) else [patterns]) if isinstance(each, str)):
        found = []
        with suppress(InputError):  # Whoever reads the file says what is wrong with its path.
            found = matching_files(usable_path(pattern))
        files += found or [Path(pattern)] * (1 + glob.has_magic(pattern))
    return files


def _evident_task(settings: Mapping[str, Any]) -> str | None:
    metric = given(settings, "stopping.metric")
    has_classes = (
        any(given(settings, key) for key in _SIGNS_OF_CLASSES) or metric in METRICS_BY_TASK["classification"][1:]
    )
    return "classification" if has_classes else None


def _mechanism_for(settings: Mapping[str, Any]) -> str:
    is_gaussian = given(settings, "privacy.delta") and given(settings, "privacy.epsilon_per_round") is None
    return "gaussian" if is_gaussian else "laplace"


def _partition_for(settings: Mapping[str, Any], files: list[Path]) -> str | None:
    if given(settings, "federation.clients") is not None:
        return None
    return "column" if given(settings, "data.client_column") else "file" if len(files) > 1 else None


def _reads_validation(settings: Mapping[str, Any]) -> bool:
    sweep = settings.get("sweep")
    is_in_sweep = isinstance(sweep, Mapping) and not _READ_VALIDATION.isdisjoint(sweep)
    return bool(is_in_sweep or settings.get("stopping"))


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
    return norm_of(mechanism) == "l2"


def keys_in(settings: Settings) -> set[str]:
    return {f"{table}.{key}" for table, keys in settings.items() if isinstance(keys, dict) for key in keys}


def merged(base: Settings, changes: Settings) -> Settings:
    """Tables merge key by key, and so do options. Other values, `faults` too, are replaced."""
    for rivals in RIVAL_KEYS:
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
