"""Folders as each format wrote them. They are never regenerated: every release must go on opening them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ddpsa_actors
from ddpsa_actors.storage.formats import CHECKPOINT_FORMAT


@pytest.mark.parametrize("format", range(1, CHECKPOINT_FORMAT + 1))
def test_an_interrupted_run_of_any_format_resumes_to_the_unbroken_result(format):
    shutil.copytree(Path(__file__).parent / "formats" / str(format), "run")
    written = [json.loads(line) for line in Path("run/rounds.jsonl").read_text().splitlines()]
    resumed, unbroken = ddpsa_actors.resume("run"), ddpsa_actors.run("run/scenario.toml")
    assert resumed.history[: len(written)] == written
    assert (resumed.rounds, resumed.privacy, resumed.traffic) == (unbroken.rounds, unbroken.privacy, unbroken.traffic)
    # The last bits may differ from those of the platform that wrote the folder.
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())
