"""Starts or joins a Dask cluster, and holds its workers to the same code, since other code could give other results."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Integral
from typing import Any, TypedDict

from ddpsa_actors.errors import InputError, WorkerError, describe
from ddpsa_actors.runtime.logs import log

# Dask's eager heap trimming and its sampling profiler both tax a loop of small rounds.
_LOCAL_SETTINGS = {
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}
_OTHER_VARIABLES = "PYTHONHASHSEED", "__DASK_PARENT_PID", "DASK_PARENT"
# A terminal sends it to the workers too, and they must finish the round that the main process is ending.
_IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"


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
    """Describes the first worker whose code differs from ours, or returns None."""
    ours = version_here()
    others = {address: theirs for address, theirs in client.run(version_here).items() if theirs != ours}
    return next((_mismatch(f"The Dask worker at {address}", theirs, ours) for address, theirs in others.items()), None)


def require_version(expected: str) -> None:
    """Raises on a worker with other code, which may have joined after the cluster was checked."""
    if (found := version_here()) != expected:
        raise VersionMismatch(_mismatch("A Dask worker", found, expected))


class VersionMismatch(InputError):
    pass


def _mismatch(worker: str, theirs: str, ours: str) -> str:
    return f"{worker} has version {theirs} of ddpsa-actors, and this process has {ours}. Install the same on both."


class ClusterArguments(TypedDict, total=False):
    workers: int | None
    scheduler: str | None


def wants_cluster(arguments: ClusterArguments) -> bool:
    workers, scheduler = arguments.get("workers"), arguments.get("scheduler")
    if workers is not None and (scheduler is not None or not isinstance(workers, Integral) or workers < 1):
        raise InputError("Give either a number of workers from 1 up, or a scheduler's address.")
    return workers is not None or scheduler is not None


def cluster_failure(client: Any, error: BaseException) -> WorkerError:
    if client.status != "running":
        return WorkerError("The Dask scheduler is gone.")
    with suppress(Exception):  # The cluster may not even answer.
        if mismatch := version_mismatch(client):
            return WorkerError(mismatch)
    return WorkerError(f"The Dask cluster failed: {describe(error)}")


def _restore_environment(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def dask_client(arguments: ClusterArguments) -> Iterator[Any]:
    """Returns a client of a new cluster on loopback, or of an existing one; None if neither is asked for."""
    if not wants_cluster(arguments):
        yield None
        return
    try:
        import dask.config
        from distributed import Client, LocalCluster
    except ImportError:
        raise InputError('Workers need Dask. Install this package with its "dask" extra.') from None
    with ExitStack() as stack:
        cluster: Any = arguments.get("scheduler")
        if workers := arguments.get("workers"):
            loopback = {
                "host": "127.0.0.1",
                "dashboard_address": "127.0.0.1:0",
                "worker_dashboard_address": "127.0.0.1:0",
            }
            sizes = {"n_workers": int(workers), "threads_per_worker": 1, "processes": True, "memory_limit": 0}
            # Workers keep copies of the data there, and it goes even if they have to be killed.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ddpsa-"))
            stack.enter_context(dask.config.set(_LOCAL_SETTINGS | {"temporary-directory": scratch}))
            # Dask sets its workers' variables in this process too.
            names = [*dask.config.get("distributed.nanny.pre-spawn-environ"), *_OTHER_VARIABLES]
            stack.callback(_restore_environment, {name: os.environ.get(name) for name in names})
            try:
                cluster = stack.enter_context(
                    LocalCluster(
                        **loopback,
                        **sizes,
                        local_directory=scratch,
                        preload=[_IGNORE_CTRL_C],
                        silence_logs=logging.CRITICAL,
                    )
                )
            except RuntimeError as error:
                advice = 'In a script, ask for them under `if __name__ == "__main__":`.'
                raise InputError(f"The Dask workers did not start: {error} {advice}") from error
        try:
            client = stack.enter_context(Client(cluster, timeout="10s", set_as_default=False))
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"The Dask scheduler at {cluster} cannot be reached: {error}") from None
        if mismatch := version_mismatch(client):
            raise InputError(mismatch)
        if not client.nthreads():
            log(logging.WARNING, "the Dask cluster has no workers yet; its work waits for one", scheduler=cluster)
        yield client
