"""From a file, a bundled name or a mapping, through `extends` and overrides, to a Scenario."""

import copy
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.scenario import catalog
from ddpsa_actors.scenario.draft import (
    CODE_KEYS,
    DATA_PATH_KEYS,
    NO_CALLER,
    NORM,
    TASK,
    Caller,
    Draft,
    SetBy,
    Settings,
    keys_in,
    merged,
    privacy_defaults,
    table_defaults,
)
from ddpsa_actors.scenario.ignored_keys import given, with_keys, without
from ddpsa_actors.scenario.modes import (
    CHEATS,
    CLIPPING_RULES,
    CUSTOM,
    NONE,
    OPTION_TABLES,
    OPTIONS_OF,
    SECRET,
    SWITCHES,
    PythonData,
    names_a_class,
)
from ddpsa_actors.scenario.schema import Provenance, Scenario

Source = str | os.PathLike[str] | Mapping[str, Any] | Scenario

MAX_FILE_BYTES = 10_000_000
MAX_EXTENDS = 100
_ACTOR_KEYS = "actors.client", "actors.server", "actors.parameter_server"
PATH_KEYS = *DATA_PATH_KEYS, *CODE_KEYS, *_ACTOR_KEYS, "observe.own_invariants", "probe.adversary"
MODE_KEYS = tuple(OPTIONS_OF)
"""They hold a path if they name a class."""
MAX_DEPTH = 50
_TOO_DEEP = f"its tables or lists are nested too deeply; the limit is {MAX_DEPTH} levels"
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_DEPTH + 1}}}", re.MULTILINE)


def load_scenario(source: Source, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Reads and checks a scenario.

    `source` is a path, a bundled name, a mapping shaped like the file, or another Scenario.
    `overrides` maps dotted keys to values, as `--set` does: `{"training.rounds": 50}`.
    """
    return source if isinstance(source, Scenario) and not overrides else read_layers(source, overrides).scenario()


def with_seeded_default(scenario: Scenario) -> Scenario:
    """Returns the scenario with seeded randomness, unless someone wrote that it is to be secret. It covers the same."""
    if not _is_secret_by_default(scenario):
        return scenario
    return load_scenario(scenario, {"privacy.randomness": "seeded", "privacy.covers": scenario.privacy.covers})


def _is_secret_by_default(scenario: Scenario) -> bool:
    return scenario.privacy.randomness == SECRET and "randomness" not in scenario.privacy.model_fields_set


class Layers(NamedTuple):
    written: Draft
    """The source's own settings over those that it inherits."""
    changes: Settings
    users: Settings
    """What the user wrote or changed, without what bundled scenarios say."""

    def scenario(self) -> Scenario:
        draft = self.written.changed(self.changes, SetBy.CHOICE)
        inherited = {key for key in draft.idle_keys() if draft.set_by.get(key) is not SetBy.CHOICE}
        return validated(draft.without(inherited), has_seed="seed" in self.users)


def validated(draft: Draft, has_seed: bool) -> Scenario:
    """Returns the draft as a checked scenario, with the defaults that depend on its data."""
    caller, written = draft.caller, {name: _without_nones(content) for name, content in draft.settings.items()}
    of_table = table_defaults(written, caller)
    settings = with_keys(written, of_table.values)
    privacy = settings.get("privacy", {})
    defaults = privacy_defaults(settings, caller, has_seed) if isinstance(privacy, dict) else {}
    if defaults:
        settings["privacy"] = privacy | defaults
    try:
        scenario = Scenario.model_validate({"clipping": {}} | settings)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    lacks_task = of_table.of_tables.get(TASK, "") is None
    if lacks_task and caller.task_of and (task := caller.task_of(scenario)):
        return validated(draft.changed(nested({TASK: task})), has_seed)
    # Nobody gave these, so a seed, data or a mechanism that is given later still decides them. But a scenario
    # cannot tell later what kind of data came from Python.
    scenario.privacy.model_fields_set.difference_update(defaults.keys() - {"covers" if caller.data else ""})
    if draft.set_by.get(NORM) is SetBy.REPLACED_MECHANISM:
        scenario.clipping.model_fields_set.discard("norm")
    if of_table.values or caller.has_model:
        implied, caller = frozenset(of_table.values), caller._replace(task_of=None)
        scenario._provenance = Provenance(implied, of_table.chosen, lacks_task, caller)
    return scenario


def _without_nones(table: Any) -> Any:
    """None takes a key back to its default."""
    if isinstance(table, list):
        return list(map(_without_nones, table))
    return {key: value for key, value in table.items() if value is not None} if isinstance(table, dict) else table


def read_layers(source: Source, overrides: Mapping[str, Any] | None, caller: Caller = NO_CALLER) -> Layers:
    implied = set[str]()
    if isinstance(source, Scenario):
        first = source.provenance.caller
        caller = caller._replace(data=caller.data or first.data, has_model=caller.has_model or first.has_model)
        if _is_secret_by_default(source) and "covers" in source.privacy.model_fields_set:
            caller = caller._replace(data=caller.data or PythonData.HELD_OUT)
        if source.clipping.norm and "norm" not in source.clipping.model_fields_set:
            implied.add(NORM)
        tables = without(source.settings(), set(source.provenance.implied))
        source = {table: keys for table, keys in tables.items() if keys != {}}
    if isinstance(source, Mapping):
        files = _with_ancestors(plain(source), Path.cwd(), ())
    elif isinstance(source, str | os.PathLike):
        files = _read(_locate(os.fspath(source), Path.cwd()), ())
    else:
        raise InputError(f"A scenario is a path, a bundled name, a mapping or a Scenario, not {source!r:.80}.")
    changes = _anchored(nested(plain(overrides or {})), Path.cwd())
    written = reduce(Draft.changed, (each.settings for each in files), Draft(caller=caller))
    written = written.marked(written.idle_keys().keys() & keys_in(files[-1].settings), SetBy.CHOICE)
    users = reduce(merged, (*(each.settings for each in files if not each.is_bundled), changes), Settings())
    return Layers(written.marked(implied, SetBy.REPLACED_MECHANISM), changes, users)


class _File(NamedTuple):
    settings: Settings
    is_bundled: bool


def parse_override(text: str) -> tuple[str, Any]:
    """Splits `table.key=value`. The value is TOML; anything else is taken as a bare string."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {text!r} must look like table.key=value.")
    try:
        return key.strip(), parse_toml(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()
    except ValueError as error:
        raise InputError(f"--set {key.strip()} cannot be read: {error}") from None


def _locate(name: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(name)
    if os.path.isfile(path):
        return path.resolve()
    bundled = catalog.bundled()
    if found := bundled.get(name.removesuffix(".toml")):
        return found
    hint = did_you_mean(name, bundled) or " `ddpsa scenarios` lists the bundled ones."
    raise InputError(f"{name!r} is neither a scenario file nor a bundled scenario.{hint}")


def _read(path: Path, extended_by: tuple[Path, ...]) -> list[_File]:
    if path in extended_by:
        raise InputError(f"extends goes in a circle: {' -> '.join(p.name for p in (*extended_by, path))}.")
    if len(extended_by) > MAX_EXTENDS:
        raise InputError(f"extends goes too deep at {path}; the limit is {MAX_EXTENDS} files.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, the limit for a scenario file.")
    try:
        settings = plain(parse_toml(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as TOML: {error}") from None
    return _with_ancestors(settings, path.parent, (*extended_by, path))


def _with_ancestors(settings: Settings, folder: Path, extended_by: tuple[Path, ...]) -> list[_File]:
    """Returns the settings of each file that this one inherits from, and last its own."""
    base = settings.pop("extends", None)
    if not isinstance(base, str | None):
        raise InputError(f"extends must be one path or bundled name, not {base!r}.")
    ancestors = [] if base is None else _read(_locate(base, folder), extended_by)
    return [*ancestors, _File(_anchored(settings, folder), bool(extended_by) and folder == catalog.BUNDLED_FOLDER)]


def _anchored(settings: Settings, folder: Path) -> Settings:
    """Makes paths absolute, so that they survive being inherited by a file in another folder."""

    def anchor(value: Any, is_path: Callable[[Any], bool] = lambda value: True) -> Any:
        if isinstance(value, list):
            return [anchor(item, is_path) for item in value]
        if not is_path(value):
            return value
        return str(folder / os.path.expanduser(value)) if isinstance(value, str | os.PathLike) else value

    def is_among(dotted: str, keys: tuple[str, ...]) -> bool:
        """A sweep and its variants name the same keys, deeper down."""
        return dotted.endswith(tuple(f".{each}" for each in keys))

    def walk(table: Settings, prefix: str) -> None:
        for key, value in table.items():
            if is_among(dotted := f"{prefix}.{key}", PATH_KEYS):
                table[key] = anchor(value)
            elif is_among(dotted, MODE_KEYS) or key == "does":
                table[key] = anchor(value, names_a_class)
            elif key == "adversaries" and isinstance(value, list):  # A sweep lists several lists of them.
                for each in chain.from_iterable(item if isinstance(item, list) else [item] for item in value):
                    walk(each if isinstance(each, dict) else {}, key)
            elif isinstance(value, dict):
                walk(value, dotted)

    walk(settings, "")
    return settings


def nested(overrides: Mapping[str, Any]) -> Settings:
    tables: Settings = {}
    for dotted, value in overrides.items():
        table, _, key = str(dotted).partition(".")
        if table == "extends":
            raise InputError("extends cannot be overridden. Name the other scenario instead.")
        if f"{table}.{key.partition('.')[0]}" in OPTION_TABLES and "." in key:
            key, _, option = key.partition(".")
            others = given(tables, f"{table}.{key}")
            value = (others if isinstance(others, dict) else {}) | {option: value}
        if table not in ("expect", "sweep") and "." in key:
            raise InputError(
                f"{dotted:.200} cannot be set by itself. Set {table}.{key.partition('.')[0]:.200} as a whole."
            )
        if not key:
            tables[table] = copy.deepcopy(value)
        elif isinstance(tables.setdefault(table, {}), dict):
            tables[table][key.strip('"')] = value
        else:
            raise InputError(f"{dotted} cannot be set: {table} is not a table.")
    return tables


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError for a text that is no TOML, or is nested too deeply."""
    if _LONG_KEY.search(text):  # The parser's time and memory grow with the square of a key's parts.
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def plain(value: Any, depth: int = 0) -> Any:
    """Returns a copy with Python's own numbers, lists and dicts in place of NumPy's, torch's, tuples and ranges."""
    if depth > MAX_DEPTH:
        raise InputError(f"The scenario cannot be read: {_TOO_DEEP}.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, depth + 1) for item in value]
    return value


# Pydantic's findings, in words

_SHAPES = {
    **dict.fromkeys(DATA_PATH_KEYS, "must be a path or a list of paths"),
    "data.positive": "must be a list of one or more labels",
    "data.missing_values": "must be a list of texts or finite numbers",
    "data.bounds": "must be [low, high], or a table of such pairs by column",
    "data.separator": 'must be one character, such as ";" or "\\t"',
}


def explain(error: ValidationError) -> str:
    return "\n".join(dict.fromkeys(_sentence(finding) for finding in error.errors()))


def keys_by_table() -> dict[str, type[BaseModel]]:
    """Returns the class that lists each table's keys."""
    found: dict[str, type[BaseModel]] = {}
    for name, field in Scenario.model_fields.items():
        kinds: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
        for kind in kinds:
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                found[name] = kind
    return found


def _sentence(finding: ErrorDetails) -> str:
    location, kind = finding["loc"], finding["type"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    if kind == "extra_forbidden":
        return f"Unknown key {key}.{_suggestion(location)}"
    if key == "clipping.method" and kind == "missing":
        methods = ", ".join(f'"{name}"' for name in CLIPPING_RULES)
        return f'clipping.method is required: {methods} or "{NONE}".'
    if kind == "missing":
        return f"{key} is required."
    if (switch := ".".join(map(str, location[:2]))) in OPTIONS_OF:
        names = ", ".join(f"'{name}'" for name in SWITCHES[switch] if name != CUSTOM)
        own = "function" if switch == "training.optimizer" else "Class"
        return f"{switch}: must be {names} or 'file.py:{own}' (got {finding['input']!r:.80})."
    if location[0] == "adversaries" and location[2:3] == ("does",):
        names = ", ".join(f"'{name}'" for name in CHEATS)
        return f"adversaries[{location[1]}].does: must be {names} or 'file.py:Class' (got {finding['input']!r:.80})."
    for prefix, shape in _SHAPES.items():
        if key.startswith(prefix):
            return f"{prefix} {shape}."
    if kind == "value_error" and key in OPTION_TABLES:
        return f"{key}: {finding['ctx']['error']} (got {finding['input']!r:.80})."
    if kind == "string_pattern_mismatch":
        return f'{key} must look like "file.py:name", not {finding["input"]!r}.'
    if kind == "model_type":
        example = ", such as { min = 0.9 } or { equals = 3 }" if location[0] == "expect" else ""
        return f"{key} must be a table{example}, not {finding['input']!r}."
    return f"{key}: {finding['msg'].replace('Input should', 'must')} (got {finding['input']!r:.80})."


def _suggestion(location: tuple[int | str, ...]) -> str:
    table, word = str(location[0]), str(location[-1])
    tables = keys_by_table()
    if table == "expect":
        return ' Write a path in quotes, with min, max or equals: "test.r2" = { min = 0.99 }.'
    if homes := [name for name, keys in tables.items() if word in keys.model_fields and name != "expect"]:
        return f" It belongs in [{homes[0]}]."
    if len(location) > 1 and word in ("extends", "seed"):
        return " It belongs at the top of the file, before any table."
    return did_you_mean(word, tables[table].model_fields if len(location) > 1 else [*Scenario.model_fields, "extends"])
