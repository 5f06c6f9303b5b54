"""Writes the reference pages from the schema, the commands, the docstrings and the rules of refusal."""

import ast
import inspect
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import fields, is_dataclass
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
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.scenario.ignored_keys import given, ignored_keys, without
from ddpsa_actors.scenario.loading import keys_by_table, nested
from ddpsa_actors.scenario.refusals import problems_in
from ddpsa_actors.scenario.tables import AllTables

MARK = "<!-- python -m docs.generate writes the rest of this page. -->\n"
REPEATED = {"devices", "faults", "adversaries", "coalitions"}
PACKAGES = "", ".studies", ".threats", ".mechanisms", ".algorithms", ".protocols", ".actors", ".testing"
SHARED = {Presentable: "What every result can do", Actor: "What every actor can do"}
NOT_FOR_USERS = {
    "AllTables",
    "Trust.masking",
    "Trust.servers",
    "Scenario.provenance",
    "Scenario.with_chosen",
    "Cast.outside_training",
    "CheckedMessage.value_count",
    "Message.value_count",
    "Personal.patterns",
    "ProbeReport.has_guarantee",
    "ProbeReport.lists_each",
    "Protocol.attachments",
    "Protocol.reader",
    "Route.begins",
    "Route.can_diverge",
    "Route.carries",
    "ParameterServer.expand_sum",
    "BufferingParameterServer.answered",
    "BufferingParameterServer.asked_at",
    "Wiretap.truth",
}
"""These classes and members have docstrings for the package's own sake."""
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
    "a buffer": {"federation.buffer": 5},
}
BASE = {"clipping.method": "static", "federation.clients": 10, "sharing.threshold": 2, "privacy.delta": 1e-5}
BASE |= {"privacy.mechanism": "gaussian", "privacy.noise_multiplier": 1.0, "privacy.epsilon_per_round": 1.0}


def row(*cells: object) -> str:
    return "| " + " | ".join(" ".join(str(each).split()).replace("|", r"\|") for each in cells) + " |\n"


def table(*header: str) -> str:
    return "\n" + row(*header) + "|---" * len(header) + "|\n"


def keys() -> Iterator[str]:
    yield "\n## Keys\n\nA file begins with any `extends` and `seed`. [Sweeps](studies.md#sweeps) has `[sweep]`.\n"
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
    yield "\n## Commands\n\nSCENARIO is the path of a scenario file, or the name of a bundled scenario.\n"
    yield table("Command", "What it does")
    takers = defaultdict(list)
    for function in (each.callback for each in app.registered_commands):
        usage = ["ddpsa", function.__name__]
        for each in inspect.signature(function).parameters.values():
            kind, info = get_args(each.annotation)
            if isinstance(info, typer.models.ArgumentInfo):
                usage.append(info.metavar or f"[{each.name.upper()}]")
            elif not info.hidden:
                flag = info.default if isinstance(info.default, str) else f"--{each.name.replace('_', '-')}"
                choices = [name for enum in (kind, *get_args(kind)) if isinstance(enum, EnumType) for name in enum]
                option = " ".join(filter(None, [flag, info.metavar or "|".join(choices)]))
                takers[option, info.help].append(function.__name__)
        yield row(f"`{' '.join(usage)}`", inspect.getdoc(function))
    yield table("Option", "Of", "Meaning")
    yield from (row(f"`{option}`", ", ".join(names), meaning) for (option, meaning), names in sorted(takers.items()))


def api() -> Iterator[str]:
    exported = {package: import_module(package) for package in (f"ddpsa_actors{each}" for each in PACKAGES)}
    public = {value for each in exported.values() for name in each.__all__ if callable(value := getattr(each, name))}
    errors = sorted((each for each in public if inspect.isclass(each) and issubclass(each, Exception)), key=name_of)
    yield "\n## Errors\n" + table("Error", "Meaning")
    yield from (row(f"`{each.__name__}`", inspect.getdoc(each)) for each in errors)
    yield "\n## Shared keywords\n" + table("Keyword", "Meaning")
    yield from (row(f"`{name}`", meaning) for name, meaning in KEYWORDS.items())
    for kind, title in SHARED.items():
        yield f"\n## {title}\n" + "".join(members_of(kind))
    seen = set(errors)
    for title, package in exported.items():
        yield f"\n## {title}\n"
        values = {value for name in package.__all__ if callable(value := getattr(package, name))} - seen
        seen |= values
        for value in sorted(
            values, key=lambda each: (inspect.isclass(each), len(bases_of(each, public)), name_of(each))
        ):
            text = inspect.getdoc(value).partition("Keywords:")[0].strip()
            if inspect.isclass(value):
                bases = "".join(f" ({each.__name__})" for each in bases_of(value, public)[:1])
                yield f"\n### {value.__name__}{bases}\n\n{text}\n"
                yield from members_of(value, public)
            else:
                yield f"\n### {value.__name__}\n\n`{value.__name__}{signature_of(value)}`\n\n{text}\n"
                yield keywords_of(value)


def name_of(value: Any) -> str:
    return value.__name__


def bases_of(value: Any, among: Container[Any]) -> list[type]:
    return [each for each in getattr(value, "__mro__", ())[1:] if each in among]


def signature_of(function: Any) -> str:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    if "Keywords:" in (function.__doc__ or ""):
        parameters = [each for each in parameters if each.name not in KEYWORDS]
        parameters.append(inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD))
    plain = str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    return re.sub(r"<.*?>(?=[,)])", "...", plain)


def keywords_of(function: Any) -> str:
    lacking = [f"`{name}`" for name in KEYWORDS if name not in inspect.signature(function).parameters]
    return f"\nIt does not take {', '.join(lacking)}.\n" if "Keywords:" in function.__doc__ and lacking else ""


def members_of(kind: type, public: Container[Any] = ()) -> Iterator[str]:
    """Lists the members that have a docstring, and names the other fields. Those of a listed base stand under it."""
    listed = bases_of(kind, {*public, *SHARED})
    inherited = {name for each in listed for name in (*dir(each), *each.__annotations__)}
    members: dict[str, tuple[str, str]] = {}
    for base in kind.__mro__:
        if base.__module__.startswith("ddpsa_actors") and base.__name__ not in NOT_FOR_USERS:
            for name, call, text in documented_in(base):
                # An actor's `receive` says what that party does with its mail.
                is_own = name not in inherited or (base is kind and name == "receive")
                if is_own and not name.startswith("_") and f"{base.__name__}.{name}" not in NOT_FOR_USERS:
                    members.setdefault(name, (call, text))
    if members:
        yield table("Member", "Meaning")
        yield from (row(f"`{call}`", text) for call, text in members.values())
    names = [each.name for each in fields(kind)] if is_dataclass(kind) else getattr(kind, "_fields", ())
    others = [name for name in names if name not in {*members, *inherited} and not name.startswith("_")]
    if others := [f"`{name}`" for name in others if f"{kind.__name__}.{name}" not in NOT_FOR_USERS]:
        yield f"\nIts {'other ' * bool(members)}fields: {', '.join(others)}.\n"


def documented_in(kind: type) -> Iterator[tuple[str, str, str]]:
    """Yields the name, the way to call it and the docstring of each member in the class's own body."""
    body = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and (text := ast.get_docstring(node)):
            is_method = inspect.isfunction(member := inspect.getattr_static(kind, node.name, None))
            if is_method:
                yield node.name, node.name + signature_of(member), text
            else:
                yield node.name, node.name, re.sub(r"^(?:Returns|Says) (.)", lambda found: found[1].upper(), text)
        elif isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
            yield node.target.id, node.target.id, following.value.value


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
    yield (
        '\n## Which features combine\n\nA "yes" means that some scenario has both the feature and that value of '
        "`sharing.scheme` or `privacy.unit`. The table shows pairs, and a larger set can conflict although each pair "
        "in it is fine. A scenario that cannot run is refused before it starts, with the reason for every conflict, "
        "and changes that settle them all.\n"
    )
    columns = [(key, value) for key in ("sharing.scheme", "privacy.unit") for value in CHOICES[key]]
    yield table("Feature", *(f"`{value}`" for _, value in columns), "It does not combine with")
    for name, own in FEATURES.items():
        rivals = [other for other, keys in FEATURES.items() if next(iter(keys)) not in own and not combine(own, keys)]
        yield row(name, *("yes" if combine(own, {key: value}) else "no" for key, value in columns), "; ".join(rivals))


PAGES = {"reference.md": (commands, keys, combinations), "python.md": (api,)}


def page(name: str) -> str:
    written = Path(__file__).with_name(name).read_text("utf-8").partition(MARK)[0]
    return written + MARK + "".join(text for part in PAGES[name] for text in part())


if __name__ == "__main__":
    for name in PAGES:
        Path(__file__).with_name(name).write_text(page(name), "utf-8")
