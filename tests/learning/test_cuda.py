"""Run where there is a GPU. TEST_DEVICE=cuda also runs test_gradients.py and test_zoo.py on it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import GAUSSIAN, interrupt, small
from torch import nn

import ddpsa_actors
from ddpsa_actors.threats import audit, probe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(4, size=200)
IMAGES, SEQUENCES = RANDOM.random((200, 28, 28)), RANDOM.random((200, 128, 16), np.float32)


def on(device, keys=None):
    settings = {"training.device": device, "data.task": "classification", "training.sample_rate": 0.5}
    return small(settings | {"clipping.method": "median", "training.optimizer": "sgd"} | (keys or {}))


def assert_agrees_with_cpu_and_repeats(x, keys=None, **options):
    cpu, cuda, again = (
        ddpsa_actors.run(on(each, keys), data=(x, LABELS), **options) for each in ("cpu", "cuda", "cuda")
    )
    assert cuda.rounds.completed == 3
    torch.testing.assert_close(cuda.model.cpu().state_dict(), cpu.model.state_dict(), rtol=1e-3, atol=1e-5)
    assert cuda.test.loss == pytest.approx(cpu.test.loss, rel=1e-3)
    assert cuda.digest == again.digest


class Head(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, nn.Linear(16, 4)

    def forward(self, x):
        found = self.body(x)
        return self.head((found[0] if isinstance(found, tuple) else found).mean(1))


class Scaled(nn.Module):
    """This loss holds a tensor that is no buffer."""

    def __init__(self):
        super().__init__()
        self.scales = torch.tensor([1.0, 2.0, 3.0, 4.0])

    def forward(self, outputs, targets):
        return nn.functional.cross_entropy(outputs * self.scales, targets)


STATIC = {"clipping.method": "static"}
KEYS = {
    "linear": {},
    "mlp": {"model.kind": "mlp"},
    "cnn": {"model.kind": "cnn"},
    "local steps": STATIC | {"model.kind": "mlp", "training.local_steps": 2},
    "federated averaging": GAUSSIAN
    | STATIC
    | {"model.kind": "cnn", "privacy.unit": "client", "training.local_steps": 2, "training.sample_rate": 1},
    "backdoor": STATIC | {"adversaries": [{"actors": ["client-0"], "does": "backdoor"}]},
    "flipped labels": STATIC | {"adversaries": [{"actors": ["client-0"], "does": "flip-labels"}]},
}
BODIES = {
    "attention": lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True),
    "LSTM": lambda: nn.LSTM(16, 16, batch_first=True),
    "LSTM in evaluation mode": lambda: nn.LSTM(16, 16, batch_first=True).eval(),
    "frozen GRU": lambda: nn.Sequential(
        nn.Linear(16, 16), nn.GRU(16, 16, batch_first=True).requires_grad_(False).eval()
    ),
    "pooling": lambda: nn.Sequential(nn.Linear(16, 32), nn.AdaptiveAvgPool2d((5, 16))),
}


@pytest.mark.parametrize("name", KEYS)
def test_a_built_in_model(name):
    assert_agrees_with_cpu_and_repeats(IMAGES, KEYS[name])


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("keys", ["linear", "federated averaging"])
def test_a_users_model(name, keys):
    keys = {key: value for key, value in KEYS[keys].items() if key != "model.kind"}
    assert_agrees_with_cpu_and_repeats(SEQUENCES, keys, model=Head(BODIES[name]()))


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0, 4.0])), Scaled()])
def test_a_loss_that_holds_tensors(loss):
    assert_agrees_with_cpu_and_repeats(SEQUENCES, model=Head(nn.Identity()), loss=loss)
    assert all(each.device.type == "cpu" for each in loss.buffers())


def test_a_model_and_records_that_are_on_the_gpu_already():
    model = Head(nn.Linear(16, 16))
    expected = ddpsa_actors.run(on("cuda"), model=model, data=(SEQUENCES, LABELS))
    data = torch.from_numpy(SEQUENCES).cuda(), torch.from_numpy(LABELS).cuda()
    assert ddpsa_actors.run(on("cuda"), model=model.cuda(), data=data).digest == expected.digest


def test_a_penalty_and_an_extractor():
    Path("own.py").write_text("import torch\ndef features():\n    return torch.nn.Conv1d(128, 2, 3)\n")
    keys = {"model.features": "own.py:features"}
    assert_agrees_with_cpu_and_repeats(SEQUENCES, keys, penalty=lambda model: next(model.parameters()).square().sum())


def test_embeddings_and_dropout_repeat_and_resume():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(), nn.Flatten(), nn.Linear(48, 4))
    tokens = RANDOM.integers(9, size=(200, 6))
    own = {"model": model, "data": (tokens, LABELS)}
    interrupt(on("cuda"), 2, **own)
    resumed = ddpsa_actors.resume("run", **own)
    assert resumed.digest == ddpsa_actors.run(on("cuda"), **own).digest
    assert ddpsa_actors.load_predictor("run", model=model).predict(tokens).tolist() == resumed.predict(tokens).tolist()


def test_the_callers_lower_precision_changes_nothing(monkeypatch):
    def digest():
        return ddpsa_actors.run(on("cuda", KEYS["cnn"]), data=(IMAGES, LABELS)).digest

    expected = digest()
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert digest() == expected
    assert (torch.backends.fp32_precision, torch.backends.cudnn.benchmark) == ("tf32", True)


def test_the_probe_and_the_audit():
    keys = (
        GAUSSIAN | STATIC | {"sharing.scheme": "none", "probe.attacks": ["membership", "inversion"], "probe.trials": 20}
    )
    own = {"data": (IMAGES[:, :4, :4], LABELS)}
    (verdict,) = probe(on("cuda", keys | {"model.kind": "mlp"}), **own).coalitions
    assert set(verdict.attacks) == {"membership", "inversion"}
    assert not audit(on("cuda", GAUSSIAN | STATIC | {"model.kind": "mlp"}), 200, **own).summary["violated"]
