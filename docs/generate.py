"""Writes the reference pages from the schema, the commands, the docstrings and the rules of refusal."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from enum import EnumType
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer.models
from pydantic.fields import FieldInfo

from ddpsa_actors.cli.main import app
from ddpsa_actors.keywords import KEYWORDS
from ddpsa_actors.presenting import Presentable
from ddpsa_actors.scenario.ignored_keys import given, ignored_keys, without
from ddpsa_actors.scenario.loading import keys_by_table, nested
from ddpsa_actors.scenario.refusals import problems_in
from ddpsa_actors.scenario.tables import AllTables

MARK = "<!-- python -m docs.generate writes the rest of this page. -->\n"
REPEATED = {"devices", "faults", "adversaries", "coalitions"}
PACKAGES = "", ".studies", ".threats", ".mechanisms", ".algorithms", ".protocols", ".actors", ".testing"
LISTED_APART = {"Presentable", "AllTables", "Observer", "Mechanism"}
CHOICES = {
    "sharing.scheme": ("additive", "seeded", "shamir", "secagg", "none", "custom"),
    "privacy.noise": ("local", "distributed", "central", "servers"),
    "privacy.unit": ("record", "person", "client"),
}
FEATURES = {
    **{f"{each} noise": {"privacy.noise": each} for each in ("local", "distributed", "central")},
    "noise from the servers": {"privacy.noise": "servers"},
    "median clipping": {"clipping.method": "median"},
    "private quantile": {"clipping.method": "private-quantile"},
    "Laplace noise": {"privacy.mechanism": "laplace"},
    "integer noise": {"privacy.mechanism": "skellam"},
    "correlated noise": {"privacy.bands": 2},
    "narrow ring": {"sharing.bits": 32, "sharing.digits": 4},
    "client sampling": {"federation.client_rate": 0.5, "federation.min_clients": 4},
    "record-level local steps": {"training.local_steps": 2, "privacy.unit": "record"},
    "random-k": {"compression.method": "random-k", "compression.keep": 0.5},
    "count sketch, or your compressor": {"compression.method": "count-sketch", "compression.keep": 0.5},
    "`verify_sums`": {"defences.verify_sums": True},
    "`same_model`": {"defences.same_model": True},
    "`max_norm`": {"defences.max_norm": 1.0},
    "robust aggregate": {"defences.aggregate": "median"},
    "an algorithm": {"training.algorithm": "scaffold"},
}
BASE = {"clipping.method": "static", "federation.clients": 10, "sharing.threshold": 2, "privacy.delta": 1e-5}
BASE |= {"privacy.mechanism": "gaussian", "privacy.noise_multiplier": 1.0, "privacy.epsilon_per_round": 1.0}


def row(*cells: object) -> str:
    return "| " + " | ".join(" ".join(str(each).split()).replace("|", r"\|") for each in cells) + " |\n"


def table(*header: str) -> str:
    return "\n" + row(*header) + "|---" * len(header) + "|\n"


def keys() -> Iterator[str]:
    for name, keys in keys_by_table().items():
        if name != "expect":
            yield f"\n### [[{name}]]\n" if name in REPEATED else f"\n### [{name}]\n"
            yield table("Key", "Default", "Meaning")
            own_first = sorted(keys.model_fields.items(), key=lambda item: item[0] not in keys.__annotations__)
            yield from (key_row(key, field) for key, field in own_first)


def key_row(key: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else "" if field.default is None else f"`{json.dumps(field.default)}`"
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [f"`{json.dumps(choice)}`" for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    return row(f"`{key}`", default, f"{', '.join(choices) + '. ' if choices else ''}{field.description}")


def commands() -> Iterator[str]:
    for function in (each.callback for each in app.registered_commands):
        parameters = inspect.signature(function).parameters.values()
        usage, options = ["ddpsa", function.__name__], []
        for each in parameters:
            kind, info = get_args(each.annotation)
            if isinstance(info, typer.models.ArgumentInfo):
                usage.append(info.metavar or f"[{each.name.upper()}]")
            elif not info.hidden:
                flag = info.default if isinstance(info.default, str) else f"--{each.name.replace('_', '-')}"
                choices = [name for enum in (kind, *get_args(kind)) if isinstance(enum, EnumType) for name in enum]
                options.append(row(f"`{' '.join(filter(None, [flag, info.metavar or '|'.join(choices)]))}`", info.help))
        yield f"\n### {function.__name__}\n\n`{' '.join(usage)}`\n\n{inspect.getdoc(function)}\n"
        yield from (table("Option", "Meaning"), *options) if options else ()


def api() -> Iterator[str]:
    yield "\n## Shared keywords\n" + table("Keyword", "Meaning")
    yield from (row(f"`{name}`", meaning) for name, meaning in KEYWORDS.items())
    yield "\n## What every result can do\n" + "".join(members_of(Presentable))
    seen = []
    for package in (import_module(f"ddpsa_actors{each}") for each in PACKAGES):
        yield f"\n## {package.__name__}\n"
        for name in sorted(package.__all__, key=lambda name: (name[0].isupper(), name)):
            if callable(value := getattr(package, name)) and value not in seen:
                seen.append(value)
                call = "" if inspect.isclass(value) else f"`{name}{signature_of(value)}`\n\n"
                yield f"\n### {name}\n\n{call}{inspect.getdoc(value).partition('Keywords:')[0].strip()}\n"
                yield from members_of(value) if inspect.isclass(value) else shared_keywords_of(value)


def signature_of(function: Any) -> str:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    if "Keywords:" in (function.__doc__ or ""):
        parameters = [each for each in parameters if each.name not in KEYWORDS]
        parameters.append(inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD))
    plain = str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    return re.sub(r"<.*?>(?=[,)])", "...", plain)


def shared_keywords_of(function: Any) -> Iterator[str]:
    if "Keywords:" in function.__doc__:
        names = [f"`{name}`" for name in KEYWORDS if name in inspect.signature(function).parameters]
        yield f"\nIts [keywords](#shared-keywords) are {', '.join(names)}.\n"


def members_of(kind: type) -> Iterator[str]:
    """Lists the public members that have a docstring, with those of the bases that are not themselves listed."""
    members: dict[str, tuple[str, str]] = {}
    for base in kind.__mro__:
        if not base.__module__.startswith("ddpsa_actors") or (base is not kind and base.__name__ in LISTED_APART):
            continue
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for node, following in zip(body, [*body[1:], None], strict=True):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and (text := ast.get_docstring(node)):
                is_method = inspect.isfunction(member := inspect.getattr_static(base, node.name, None))
                members.setdefault(node.name, (node.name + (signature_of(member) if is_method else ""), text))
            elif isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
                members.setdefault(node.target.id, (node.target.id, following.value.value))
    if shown := [row(f"`{call}`", text) for name, (call, text) in members.items() if not name.startswith("_")]:
        yield from (table("Member", "Meaning"), *shown)


def combine(*wanted: dict[str, Any]) -> bool:
    """Says whether any sharing scheme, noise placement and unit make a scenario that has all of these keys."""
    fixed = {key: value for each in wanted for key, value in each.items()}
    if any(fixed[key] != value for each in wanted for key, value in each.items()):
        return False
    for values in product(*([fixed[key]] if key in fixed else each for key, each in CHOICES.items())):
        settings = nested(BASE | dict(zip(CHOICES, values, strict=True)) | fixed)
        settings = without(settings, set(ignored_keys(settings)))
        has_all = all(given(settings, key) is not None for key in fixed.keys() - {"sharing.digits"})
        if has_all and not problems_in(AllTables.model_validate(settings)):
            return True
    return False


def combinations() -> Iterator[str]:
    columns = [(key, value) for key in ("sharing.scheme", "privacy.unit") for value in CHOICES[key]]
    yield table("Feature", *(f"`{value}`" for _, value in columns), "It does not combine with")
    for name, own in FEATURES.items():
        rivals = [other for other, keys in FEATURES.items() if next(iter(keys)) not in own and not combine(own, keys)]
        yield row(name, *("yes" if combine(own, {key: value}) else "no" for key, value in columns), "; ".join(rivals))


PAGES = {"scenarios.md": keys, "commands.md": commands, "reference.md": api, "combinations.md": combinations}


def page(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8").partition(MARK)[0] + MARK + "".join(PAGES[name]())


if __name__ == "__main__":
    for name in PAGES:
        Path(__file__).with_name(name).write_text(page(name), "utf-8")
