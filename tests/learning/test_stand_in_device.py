"""What CUDA needs, as far as it shows without a GPU: on torch's fake CUDA tensors, and in the settings of a run."""

from functools import partial

import pytest
import torch
from support import small
from torch import nn
from torch._subclasses import FakeTensorMode

from ddpsa_actors.learning import torch_settings
from ddpsa_actors.learning.isolation.loss import PerRecord
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.simulation.preparation import prepare_learning

SCALES, CUDA, BACKENDS = torch.tensor([1.0, 2.0, 3.0]), torch.device("cuda", 0), torch.backends


@pytest.fixture(autouse=True)
def without_cudas_generator(monkeypatch):
    monkeypatch.setattr(torch_settings, "_generators_of", lambda device: [torch.default_generator])


def attention_kernels():
    names = "flash", "mem_efficient", "cudnn", "math"
    return [name for name in names if getattr(BACKENDS.cuda, f"{name}_sdp_enabled")()]


@pytest.mark.skipif(not hasattr(BACKENDS, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize("kind", [("generic", "all"), ("cuda", "all"), ("cuda", "conv"), ("cuda", "matmul")])
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_a_callers_precision_is_set_aside_and_given_back(kind, precision, monkeypatch, request):
    def precisions():
        return [each.fp32_precision for each in (BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.cuda.matmul)]

    request.addfinalizer(
        partial(torch._C._set_fp32_precision_setter, *kind, torch._C._get_fp32_precision_getter(*kind))
    )
    torch._C._set_fp32_precision_setter(*kind, precision)
    monkeypatch.setattr(BACKENDS.cudnn, "benchmark", True)
    before = precisions()
    with TorchSettings(CUDA).scoped():
        assert ("tf32" in precisions(), BACKENDS.cudnn.benchmark, BACKENDS.cudnn.deterministic) == (False, False, True)
    assert (precisions(), BACKENDS.cudnn.benchmark) == (before, True)


def test_attention_takes_the_one_kernel_whose_backward_pass_repeats():
    before = attention_kernels()
    with TorchSettings(CUDA).scoped():
        assert attention_kernels() == ["math"]
    assert attention_kernels() == before != ["math"]


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[..., None])[0][:, -1]


@pytest.mark.parametrize(("model", "uses_cudnn"), [(Recurrent(1, 1, batch_first=True).eval(), False), (None, True)])
def test_a_recurrent_model_does_without_cudnn(model, uses_cudnn):
    settings = prepare_learning(small(), Supplied(model=model)).problem.torch_settings
    with TorchSettings(CUDA, uses_cudnn=settings.uses_cudnn).scoped():
        assert BACKENDS.cudnn.enabled == uses_cudnn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = SCALES

    def forward(self, outputs, targets):
        return nn.functional.cross_entropy(outputs * self.scales, targets)


@pytest.mark.skipif(
    BACKENDS.cuda.is_built() and not torch.cuda.is_available(), reason="a torch with CUDA asks the driver for this copy"
)
@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(SCALES), Scaled(), lambda outputs, targets: (outputs * SCALES).sum(1) * targets]
)
def test_a_losss_tensors_follow_the_records_to_the_device(loss):
    with FakeTensorMode(allow_non_fake_inputs=True):
        outputs, targets = torch.zeros(1, 3, device=CUDA), torch.zeros(1, dtype=torch.int64, device=CUDA)
        with pytest.raises(RuntimeError, match=r"[Dd]evice"):
            loss(outputs, targets)
        assert PerRecord(loss)._of_one(outputs, targets).device == CUDA
    assert SCALES.device.type == "cpu"
