"""`model.features`."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from support import SMALL, digests, interrupt, small, tree, write

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.scenario.catalog import BUNDLED_FOLDER
from ddpsa_actors.studies import sweep

CODE = """
import torch
from torch import nn

class Squares(nn.Module):
    def forward(self, x):
        with open(LOG, "a") as log:
            print(len(x), file=log)
        return BODY

def extractor():
    return Squares()
"""
KEYS = {"model.features": "mine.py:extractor", "data.source": "npz", "data.path": "t.npz"}
RECORDS = 3000


@pytest.fixture(autouse=True)
def records():
    x = torch.randn(RECORDS, 2).numpy()
    np.savez("t.npz", x=x, y=(x**2).sum(1))
    extractor("torch.cat([x, x * x], 1)")
    return x


def extractor(body):
    write("mine.py", CODE.replace("BODY", body).replace("LOG", repr(str(Path("seen").resolve()))))


def extractions():
    """How often it was called since the last time, which is once for each pass of up to 128 records."""
    seen = len(Path("seen").read_text().split())
    Path("seen").unlink()
    return seen


def test_the_run_is_that_on_the_features_and_so_are_its_predictions(records):
    result = ddpsa_actors.run(small(KEYS), out="run")
    features = np.hstack([records, records**2])
    plain = ddpsa_actors.run(small(), data=(features, (records**2).sum(1)))
    assert result.digest == plain.digest
    assert ddpsa_actors.budget(small(KEYS)).epsilon == result.privacy.epsilon
    for predictor in (result, ddpsa_actors.load_predictor("run")):
        np.testing.assert_allclose(predictor.predict(records), plain.predict(features), 1e-5, 1e-6)


def test_a_resumed_run_and_a_sweep_pay_once():
    interrupt(small(KEYS), 1)
    cold = extractions()
    whole = ddpsa_actors.resume("run")
    warm = extractions()
    assert cold - warm == -(-RECORDS // 128)
    summary = sweep(SMALL | {"sweep": {"seed": [0, 1, 2]}}, "out", overrides=KEYS)
    assert extractions() == cold + 2 * warm + 1  # The check before the runs extracts one record.
    assert digests(summary)[0] == whole.digest
    assert [path.parent.as_posix() for path in Path("out").rglob("features/*")] == ["out/features"]


def test_a_damaged_or_outdated_cache_is_not_used_and_only_our_files_are_removed():
    first = ddpsa_actors.run(small(KEYS), out="run")
    (cached,) = Path("run/features").iterdir()
    content = cached.read_bytes()
    cached.write_bytes(content[:-8] + bytes(8))
    assert ddpsa_actors.resume("run").digest == first.digest
    assert len(cached.read_bytes()) == len(content)
    assert cached.read_bytes()[-8:] == content[-8:]
    write("run/features/mine.safetensors")
    extractor("torch.cat([x, x * x * x], 1)")
    assert ddpsa_actors.run(small(KEYS), out="run", overwrite=True).digest != first.digest
    assert (cached.exists(), len(tree("run/features"))) == (False, 2)
    ddpsa_actors.run(small(), out="run", overwrite=True)
    assert list(tree("run/features")) == ["mine.safetensors"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("(x, x)", "must return one tensor"),
        ("x @ torch.ones(5, 5)", "failed with RuntimeError"),
    ],
)
def test_a_bad_extractor_is_refused_and_leaves_nothing(body, message):
    extractor(body)
    with pytest.raises(InputError, match=rf"model\.features.*{message}"):
        ddpsa_actors.run(small(KEYS), out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(("size", "scales", "angles"), [(28, 2, 8), (32, 3, 4), (15, 1, 6)])
def test_the_scattering_transform_is_kymatios(size, scales, angles):
    from kymatio.scattering2d.frontend.numpy_frontend import ScatteringNumPy2D

    images = torch.rand(2, 3, size, size)
    ours = runpy.run_path(str(BUNDLED_FOLDER / "code/scattering.py"))["Scattering"](size, scales, angles)(images)
    theirs = ScatteringNumPy2D(scales, (size, size), angles)(images.numpy())
    np.testing.assert_allclose(ours.reshape(theirs.shape), theirs, 5e-4, 1e-7)  # It takes pi for 3.1415.
