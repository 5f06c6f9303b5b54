"""A worker with other code could give other results, or spend another epsilon."""

from collections.abc import Callable
from typing import Any

from ddpsa_actors.errors import InputError


def _version_reader() -> Callable[[], str]:
    # A nested function travels whole, so a worker can answer whatever it has installed.
    def version_here() -> str:
        import hashlib
        import pathlib
        from importlib import metadata, util

        spec = util.find_spec("ddpsa_actors")
        if spec is None or spec.origin is None:
            return "none"
        # Two commits can have one version number.
        sources = sorted(path.read_text("utf-8") for path in pathlib.Path(spec.origin).parent.rglob("*.py"))
        code = hashlib.sha256("".join(sources).encode()).hexdigest()[:8]
        try:
            return f"{metadata.version('ddpsa-actors')} (code {code})"
        except metadata.PackageNotFoundError:
            return f"code {code}"

    return version_here


version_here = _version_reader()


def version_mismatch(client: Any) -> str | None:
    """In words, for the first of the cluster's workers that has one."""
    ours = version_here()
    others = {address: theirs for address, theirs in client.run(version_here).items() if theirs != ours}
    return next((_mismatch(f"The Dask worker at {address}", theirs, ours) for address, theirs in others.items()), None)


def require_version(expected: str) -> None:
    """On a worker, which may have joined after the cluster was checked."""
    if (found := version_here()) != expected:
        raise VersionMismatch(_mismatch("A Dask worker", found, expected))


class VersionMismatch(InputError):
    pass


def _mismatch(worker: str, theirs: str, ours: str) -> str:
    return f"{worker} has version {theirs} of ddpsa-actors, and this process has {ours}. Install the same on both."
