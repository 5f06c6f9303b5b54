"""A sweep's runs in this process."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ddpsa_actors.errors import Interrupted, describe
from ddpsa_actors.runtime.blocking import run_blocking
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.simulation.judging import invariants_named_by
from ddpsa_actors.storage.files import WriteError
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.storage.runs import Attachments, Run
from ddpsa_actors.studies.pending import Ended, InputChanged, InputWatch, PendingRun


def in_process(runs: Sequence[PendingRun], shared: Attachments, watch: InputWatch, stop: threading.Event) -> Ended:
    for pending in runs:
        if stop.is_set():
            raise Interrupted
        try:
            finish_run(_prepared_under(watch, pending, shared, stop), pending.folder, stop)
        except (Interrupted, WriteError, InputChanged):
            raise
        except Exception as error:
            yield pending.folder.path, describe(error)
        else:
            yield pending.folder.path, None


def _prepared_under(watch: InputWatch, pending: PendingRun, shared: Attachments, stop: threading.Event) -> Run:
    try:
        return prepared(pending, shared, stop)
    finally:
        watch.require_unchanged([pending])  # After the reading, so that no change can slip in between.


def prepared(pending: PendingRun, shared: Attachments, stop: threading.Event, *observers: Observer) -> Run:
    attachments = replace(shared, observers=[*observers, *invariants_named_by(pending.scenario)], stop=stop)
    return Run(pending.scenario, attachments, as_written=pending.as_written)


def finish_run(run: Run, folder: RunFolder, stop: threading.Event) -> None:
    if folder.has_checkpoint:
        with folder.locked():
            run_blocking(partial(run.resume_in, folder, folder.load()), stop)
    else:
        run_blocking(partial(run.start_in, folder, replaceable=lambda: ()), stop)
