"""Paths that users give."""

import glob
import os
from pathlib import Path

from ddpsa_actors.errors import InputError

_LONGEST_NAME = 255


def usable_path(given: str | os.PathLike[str], what: str = "The path") -> Path:
    """Refuses a path that the system could not even look up. It need not exist."""
    path = Path(given)
    try:
        if any(len(os.fsencode(part)) > _LONGEST_NAME for part in path.parts):
            raise ValueError(f"a name in it is too long; the limit is {_LONGEST_NAME} bytes")
        path.stat()
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        raise InputError(f"{what} {str(path)!r:.80} cannot be used: {getattr(error, 'strerror', error)}.") from None
    return path


def matching_files(pattern: Path) -> list[Path]:
    """Returns the files in sorted order.

    As much of the path as exists is taken literally, since it may hold brackets.
    """
    if os.path.exists(pattern):
        return [pattern]
    root = next((folder for folder in pattern.parents if os.path.isdir(folder)), Path())
    found = (root / name for name in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True))
    # Excel leaves a lock file beside a workbook that is open.
    return sorted(path for path in found if path.is_file() and not path.name.startswith("~$"))
