"""Run where there is a GPU. TEST_DEVICE=cuda also runs test_gradients.py on it."""

import numpy as np
import pytest
import torch
from support import small
from torch import nn

import ddpsa_actors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(4, size=200)


def run_on(device, x, keys=None, **options):
    settings = {"training.device": device, "data.task": "classification", "training.sample_rate": 0.5}
    training = {"clipping.method": "median", "training.optimizer": "sgd"}
    return ddpsa_actors.run(small(settings | training | (keys or {})), data=(x, LABELS), **options)


@pytest.mark.parametrize("kind", ["linear", "mlp", "cnn"])
def test_cuda_agrees_with_cpu_and_repeats_itself(kind):
    x = RANDOM.random((200, 28, 28))
    cpu, cuda, again = (run_on(device, x, {"model.kind": kind}) for device in ("cpu", "cuda", "cuda"))
    torch.testing.assert_close(cuda.model.cpu().state_dict(), cpu.model.state_dict(), rtol=1e-3, atol=1e-5)
    assert cuda.digest == again.digest


def test_embeddings_and_dropout_repeat_on_cuda():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(), nn.Flatten(), nn.Linear(48, 4))
    tokens = RANDOM.integers(9, size=(200, 6))
    assert run_on("cuda", tokens, model=model, out="run").digest == run_on("cuda", tokens, model=model).digest
