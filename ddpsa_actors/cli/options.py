"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from ddpsa_actors.scenario.schema import Scenario


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


class LogFormat(StrEnum):
    console = "console"
    json = "json"


ScenarioName = Annotated[str, typer.Argument(metavar="SCENARIO", help="A scenario file, or a bundled name.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="TABLE.KEY=VALUE", help="Override a key. May be repeated.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout, and nothing else there.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write. Default: a new one under runs/.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the results that are in --out.")]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="Start a local Dask cluster of N processes.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use a running Dask cluster.")]
Level = Annotated[LogLevel, typer.Option("--log-level", case_sensitive=False, help="Least level of event to log.")]
Format = Annotated[LogFormat, typer.Option("--log-format", help="How events are written to stderr.")]


def scenario_from(name: str, overrides: list[str] | None) -> "Scenario":
    from ddpsa_actors.scenario.loading import load_scenario

    return load_scenario(name, parsed(overrides))


def parsed(overrides: list[str] | None) -> dict[str, Any]:
    from ddpsa_actors.scenario.loading import parse_override

    return dict(map(parse_override, overrides or ()))


def new_folder(scenario: str) -> Path:
    from ddpsa_actors.storage.files import unused_path

    return unused_path(Path("runs", short_name(scenario)))


def short_name(scenario: str) -> str:
    """Returns a name for what a command writes. It has no dots, since those would pass for a suffix."""
    return Path(scenario).name.removesuffix(".toml").replace(".", "-")
