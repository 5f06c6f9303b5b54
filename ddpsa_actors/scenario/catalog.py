"""The scenarios that ship with the package."""

import fnmatch
import os
import re
import tomllib
from functools import cache
from pathlib import Path

BUNDLED_FOLDER = Path(__file__).resolve().parent / "bundled"
GROUPS = {
    "The paper's protocol and its baselines": ("paper-adaptive", "paper*", "layerwise"),
    "The paper's task with a guarantee that holds": ("sound-adaptive", "sound-*"),
    "Real data": ("breast-cancer", "fashion-mnist*"),
    "Other ways to train privately": ("dp-sgd", "dp-*"),
    "Protocols and their costs": ("secagg", "one-server-or-many", "sixteen-bits", "compressed", "deployment"),
    "Faults and slow devices": ("lost-client", "lossy-network", "server-crash-*", "stragglers", "slow-phones"),
    "Buffered rounds": ("fedbuff", "wait-or-buffer"),
    "What a coalition learns": ("threat-some-servers", "threat-*"),
    "Recovering an image from an update": ("inversion-unprotected", "inversion-*"),
    "Cheating parties and defences": ("cheat-scale", "cheat*", "poisoning"),
}
"""Each group's scenarios, as patterns of their names. The first is the one to try first."""


def grouped() -> dict[str, list[str]]:
    names = list(bundled())
    return {
        title: list(dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(names, pattern)))
        for title, patterns in GROUPS.items()
    }


def first_command(name: str) -> str:
    """Returns the command that shows what a bundled scenario is about, which its headline may name."""
    verb = headline(bundled()[name]).partition(":")[0].lower()
    return f"ddpsa {verb if verb in ('probe', 'audit', 'sweep') else 'run'} {name}"


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED_FOLDER.glob("*.toml"), key=lambda path: path.stem)}


def is_bundled_data(path: object) -> bool:
    """Says whether a bundled scenario names these very files, which are public."""
    if isinstance(path, list):
        return all(map(is_bundled_data, path))
    return isinstance(path, str) and os.path.normpath(path) in _data_paths()


@cache
def _data_paths() -> set[str]:
    tables = (tomllib.loads(each.read_text(encoding="utf-8")).get("data", {}) for each in bundled().values())
    return {os.path.normpath(BUNDLED_FOLDER / each["path"]) for each in tables if "path" in each}


def headline(path: Path) -> str:
    """Returns the comment on a bundled file's first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def portable_text(path: Path) -> str:
    """Returns the file with absolute paths to its bundled data and code, so that a copy runs from any folder."""
    return re.sub('"(?=(data|code)/)', lambda _: f'"{BUNDLED_FOLDER.as_posix()}/', path.read_text(encoding="utf-8"))
