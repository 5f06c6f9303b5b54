"""The scenarios that ship with the package."""

import re
from pathlib import Path

BUNDLED_FOLDER = Path(__file__).resolve().parent / "bundled"


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED_FOLDER.glob("*.toml"), key=lambda path: path.stem)}


def headline(path: Path) -> str:
    """Returns the comment on a bundled file's first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def portable_text(path: Path) -> str:
    """Returns the file with the paths of its bundled data and code made absolute, so that a copy
    runs from any folder.
    """
    return re.sub('"(?=(data|code)/)', lambda _: f'"{BUNDLED_FOLDER.as_posix()}/', path.read_text(encoding="utf-8"))
