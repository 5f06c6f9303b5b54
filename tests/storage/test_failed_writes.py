"""Whichever write fails, the earlier results stay whole, and the new ones can still be finished."""

import errno
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
from support import COMMAND, digests, interrupt, small, tree, wait_for_rounds, write

import ddpsa_actors
from ddpsa_actors import InputError, RunError
from ddpsa_actors.storage import files
from ddpsa_actors.studies import report, resume_sweep, sweep


def run_into(seed, **options):
    return ddpsa_actors.run(small({"seed": seed, "training.checkpoint_every": 2}), out="out", **options).digest


def sweep_into(seed, **options):
    seeds = [seed, seed + 1][: 2 - seed]
    return digests(sweep(small({"training.rounds": 1}).settings() | {"sweep": {"seed": seeds}}, "out", **options))


KINDS = {
    "run": (run_into, lambda: ddpsa_actors.resume("out").digest, "checkpoint.safetensors"),
    "sweep": (sweep_into, lambda: digests(resume_sweep("out")), "sweep.json"),
}


@contextmanager
def failing(call, number):
    """Makes that call of `os` fail once, after so many successes."""
    real, calls = getattr(os, call), count()

    def counted(*arguments):
        if next(calls) == number:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, call, counted)
        yield


def each_failure(call, action):
    """Yields after the action has failed at each call in turn, from the same folder."""
    Path("out").mkdir(exist_ok=True)
    shutil.copytree("out", "pristine")
    for number in count():
        shutil.rmtree("out")
        shutil.copytree("pristine", "out")
        try:
            with failing(call, number):
                action()
        except RunError as error:
            yield error
        else:
            assert number > 1
            return


def in_place():
    return {name: content for name, content in tree("out").items() if not name.startswith(".ddpsa-next")}


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_overwrite_keeps_the_earlier_results_until_it_has_its_own(kind, call):
    start, resume, marker = KINDS[kind]
    new, old = start(1), start(0, overwrite=True)
    write("out/notes.txt")
    before = tree("out")
    for error in each_failure(call, lambda: start(1, overwrite=True)):
        assert ("No space left" in str(error), in_place()) == (True, before)
        has_begun = Path("out/.ddpsa-next", marker).exists()
        assert resume() == (new if has_begun else old)
        assert (Path("out/.ddpsa-next").exists(), Path("out/notes.txt").exists()) == (False, True)
    assert resume() == new
    assert not Path("out/runs/0002").exists()


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_first_run_can_be_finished_after_any_failed_write(kind, call):
    start, resume, marker = KINDS[kind]
    expected = start(0)
    shutil.rmtree("out")
    for _ in each_failure(call, lambda: start(0)):
        assert (resume() if Path("out", marker).exists() else start(0)) == expected


def test_a_report_that_cannot_be_written_leaves_the_earlier_one(ddpsa):
    ddpsa("probe", "paper-static", "--set=probe.trials=20", "--coalition=server-0", "--out=out")
    report("out")
    before = tree("out")
    for _ in each_failure("fsync", lambda: report("out", "svg")):
        assert tree("out") == before


@pytest.mark.parametrize("renames", range(0, 24, 3))
def test_a_kill_while_the_files_change_places_is_mended_by_a_resume(renames, monkeypatch):
    new, _ = run_into(1), run_into(0, overwrite=True)
    real = files._rename_all

    def cut_short(pairs):
        if not any(target == Path("out/summary.json") for _, target in pairs):
            return real(pairs)
        real(pairs[:renames])
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(files, "_rename_all", cut_short)
        run_into(1, overwrite=True)
    assert ddpsa_actors.resume("out").digest == new == run_into(1, overwrite=True)


def test_an_interrupted_overwrite_goes_on_by_the_folders_own_name():
    old = ddpsa_actors.run(small(), out="run").digest
    interrupt(small({"seed": 1}), 1, overwrite=True)
    assert files.read_json(Path("run/summary.json"))["digest"] == old
    resumed = ddpsa_actors.resume("run")
    assert (resumed.digest, resumed.folder) == (ddpsa_actors.run(small({"seed": 1})).digest, Path("run"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_folder_opens_without_a_write(kind, monkeypatch):
    start, resume, _ = KINDS[kind]
    expected = start(0)
    for lock in Path("out").rglob(".lock"):
        lock.unlink()
    stamps = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # A test may run as root.
    assert resume() == expected
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == stamps


def test_a_checkpoint_that_may_not_be_read_is_not_called_damaged(monkeypatch):
    run_into(0)
    real = Path.open

    def guarded(path, *arguments, **options):
        if path.name == "checkpoint.safetensors":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", guarded)
    with pytest.raises(InputError, match="cannot be read: Permission denied"):
        ddpsa_actors.resume("out")


def test_a_closed_terminal_stops_a_run_cleanly():
    process = subprocess.Popen(
        [*COMMAND, "run", "paper-adaptive", "--out=run"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    wait_for_rounds(process, 3)
    process.send_signal(signal.SIGHUP)
    assert ("ddpsa resume run" in process.communicate()[1], process.returncode) == (True, 130)


def test_control_bytes_reach_no_csv_file():
    assert files.csv_text(["a\x1b[2J"], [["\x9bb", ["\x9b"], 1]]) == 'a\\x1b[2J\r\n\\x9bb,"[""\\x9b""]",1\r\n'
