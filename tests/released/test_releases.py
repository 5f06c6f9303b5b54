"""What a release gave must not move. Its code comes from the git history, and runs on this same machine."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import FASHION_MNIST, StopAfter, digests, own_files, small, tree, write

import ddpsa_actors
from ddpsa_actors.studies import report, resume_sweep

RELEASES = ["75e2cd4", "f4fdcfa"]
HERE = Path(__file__).parent
ROOT = HERE.parent.parent


class Code:
    """One version of the package."""

    def __init__(self, root, commit=None):
        self.root, self.commit = root, commit

    def run(self, program, *arguments, folder="."):
        """What one of the programs in this folder prints, read as JSON."""
        Path(folder).mkdir(exist_ok=True)
        command = [sys.executable, HERE / "programs" / program, *arguments]
        environment = os.environ | {"PYTHONPATH": str(self.root)}
        finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        found = json.loads(finished.stdout)
        assert Path(found.pop("package")).is_relative_to(self.root), "the program ran on other code"
        return found


@pytest.fixture(scope="session", params=RELEASES)
def released(request, tmp_path_factory):
    command = ["git", "archive", "--format=zip", request.param, "ddpsa_actors"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs a clone whose history holds {request.param}")
    folder = tmp_path_factory.mktemp(request.param)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return Code(folder, request.param)


@pytest.fixture(scope="session")
def current():
    return Code(ROOT)


since_f4fdcfa = pytest.mark.parametrize("released", RELEASES[1:], indirect=True)
CORRECTED = {"chance_spread"}
SENTENCES = {"notes", "warnings", "set_aside"}


def as_released(now, before):
    """Without the keys that were added since, and with the released value of each value that was wrong."""
    if isinstance(now, dict) and isinstance(before, dict):
        return {key: _value_as_released(key, now[key], before[key]) for key in before}
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        return list(map(as_released, now, before))
    return now


def _value_as_released(key, now, before):
    if key in SENTENCES and isinstance(before, list):  # More may be said since, and nothing less.
        said = [each.replace("diagnostics", "instrument readings") for each in now]
        return [each for each in said if each in before]
    if key in SENTENCES and isinstance(before, int):
        return min(now, before)
    return before if key in CORRECTED else as_released(now, before)


@pytest.mark.long
def test_the_bundled_scenarios_give_what_they_gave(released, current):
    images = FASHION_MNIST if os.path.isdir(FASHION_MNIST) else ""
    before = released.run("bundled_digests.py", images)
    now = current.run("bundled_digests.py", images, *before)
    assert len({each["digest"] for each in before.values() if each}) > 15
    for name, outcome in before.items():
        assert as_released(now[name], outcome) == outcome, name


@pytest.mark.long
def test_a_program_that_uses_every_released_name_gives_what_it_gave(released, current):
    program = f"uses_{released.commit}.py"
    before, now = released.run(program, folder="before"), current.run(program, folder="now")
    for part, outcome in before.items():
        assert as_released(now[part], outcome) == outcome, part


def test_every_released_name_is_there_with_its_arguments(released, current):
    before, now = released.run("public_names.py"), current.run("public_names.py")
    assert len(before) > 200
    if released.commit == "75e2cd4":
        before[
            "ddpsa_actors.testing.Cast.create"
        ] = {}  # It took the simulator's own objects, which no user could make.
    assert as_released(now, before) == before


@pytest.mark.long
@since_f4fdcfa
def test_combinations_of_modes_are_refused_or_give_what_they_gave(released, current):
    before, now = (each.run("combined_modes.py", "500") for each in (released, current))
    assert 100 < sum(isinstance(each, dict) for each in before.values()) < 400
    for keys, outcome in before.items():
        assert as_released(now[keys], outcome) == outcome, keys


def test_a_releases_folders_open_whole_after_a_move_and_a_copy_through_windows(released):
    own_files("before/in", dropout=0)  # Its masks are not those of the releases.
    written = released.run("write_folders.py", folder="before")
    Path("before").rename("after")
    whole = tree("after/run")
    for path in Path("after").rglob("*.jsonl"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))

    assert len(ddpsa_actors.load_predictor("after/run").predict("after/in/t.csv")) == 30
    for name in ("run", "stopped-run"):
        result = ddpsa_actors.resume(f"after/{name}")
        assert "gave your model and your loss whole batches" in result.privacy.notes[-1]
        assert as_released(result.summary, written["summary"]) | {"timing": None} == written["summary"] | {
            "timing": None
        }
        np.testing.assert_array_equal(
            ddpsa_actors.load_predictor(f"after/{name}").predict("after/in/t.csv"), result.predict("after/in/t.csv")
        )
        for file in ("rounds.jsonl", "trace.jsonl", "ledger.json", "exchange.json", "model.safetensors"):
            assert Path("after", name, file).read_bytes() == whole[file], file
    for name in ("sweep", "stopped-sweep"):
        assert digests(resume_sweep(f"after/{name}")) == written["digests"]
    assert report("after/sweep").exists()

    write("after/run/figures/loss-final.svg", whole["figures/loss.svg"])
    ddpsa_actors.run(small(), out="after/run", overwrite=True)
    ddpsa_actors.run(small(), out="fresh")
    assert tree("after/run").keys() == {*tree("fresh"), "figures/loss-final.svg"}


@since_f4fdcfa
def test_a_releases_defended_runs_resume_and_its_features_findings_and_reports_are_known(released, ddpsa):
    written = released.run("write_busy_folders.py")
    whole = tree("run")
    for name in ("run", "stopped-run"):
        summary = as_released(ddpsa_actors.resume(name).summary, written["summary"])
        assert summary | {"timing": None} == written["summary"] | {"timing": None}
        for file in ("rounds.jsonl", "trace.jsonl", "ledger.json", "exchange.json", "model.safetensors"):
            assert Path(name, file).read_bytes() == whole[file], file

    ddpsa_actors.run(small(), out="run", overwrite=True)
    ddpsa_actors.run(small(), out="fresh")
    assert tree("run").keys() == tree("fresh").keys()
    assert ddpsa(*written["probe"], "--overwrite").code == 0
    assert not Path("found/report.html").exists()


@since_f4fdcfa
def test_a_releases_sampled_skellam_noise_resumes_as_it_began_and_can_be_asked_for(released):
    written = released.run("write_skellam_folders.py")
    stopper = StopAfter(4)
    with pytest.raises(ddpsa_actors.Interrupted):  # Its checkpoint is then in today's format.
        ddpsa_actors.resume("stopped-run", observers=[stopper], stop=stopper.event)
    asked_for = ddpsa_actors.run(written["study"], overrides={"privacy.amplification": "generic"})
    assert ddpsa_actors.resume("stopped-run").digest == asked_for.digest == written["digests"][0]
    assert [run["digest"] for run in resume_sweep("stopped-sweep")["runs"]] == written["digests"]
    assert ddpsa_actors.run(written["study"]).digest != written["digests"][0]
