import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from support import FASHION_MNIST, Finished

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fixed_keys(monkeypatch):
    """Secret runs get keys that differ from each other, and not from one test run to the next."""
    monkeypatch.setattr(
        "ddpsa_actors.runtime.streams.secrets", SimpleNamespace(token_bytes=np.random.default_rng(0).bytes)
    )


@pytest.fixture(scope="session")
def fashion_mnist():
    if not os.path.isdir(FASHION_MNIST):
        pytest.skip("set FASHION_MNIST to a folder of the IDX files")
    return FASHION_MNIST


@pytest.fixture
def ddpsa(capsys, monkeypatch):
    """Runs the command in this process."""
    from ddpsa_actors.cli.main import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["ddpsa", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exited:
            main()
        return Finished(exited.value.code, *capsys.readouterr())

    return run


def pytest_configure():
    """A job in the background ignores Ctrl-C, and so would the commands that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
