"""Every registered mechanism against what it declares."""

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import cumulative_trapezoid
from support import small

from ddpsa_actors import InputError, budget
from ddpsa_actors.privacy.mechanisms.built_in import Laplace
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.modes import MECHANISMS
from ddpsa_actors.simulation.assembly.mechanisms import mechanism_for
from ddpsa_actors.testing import assert_invariants
from ddpsa_actors.threats import audit


@pytest.fixture(params=MECHANISMS)
def scenario(request):
    keys = {"privacy.mechanism": request.param, f"privacy.{MECHANISMS[request.param].level_key}": 1.0}
    return small(keys | {"privacy.delta": 1e-5, "model.kind": "mlp"})


def test_the_register_agrees_with_the_class(scenario):
    mechanism, entry = mechanism_for(scenario), MECHANISMS[scenario.privacy.mechanism]
    assert (entry.is_integer, scenario.privacy.mechanism) == (mechanism.is_integer, mechanism.name.lower())
    assert entry.norm == f"l{mechanism.order}"
    assert (entry.level_key == "epsilon_per_round") == (mechanism.pure_epsilon(1.0) is not None)


def test_a_draw_and_a_sum_of_parts_have_the_declared_density_and_median(scenario):
    mechanism, request = mechanism_for(scenario), NoiseRequest(Streams(0), "noise", range(3), 1, 20_000)
    grid = np.linspace(-40, 40, 80_001)
    mass = cumulative_trapezoid(np.exp(mechanism.log_density(np.abs(grid))), grid, initial=0)

    def cdf(values):
        return np.interp(values, grid, mass / mass[-1])

    assert cdf(mechanism.median_size) == pytest.approx(0.75, abs=1e-4)
    parts = []
    if mechanism.is_integer:
        parts = [mechanism.draw_steps(request, np.full(20_000, 1e4), 3).sum(axis=0) / 1e4]
    elif mechanism.is_divisible:
        parts = [mechanism.draw_part(request, 3).sum(axis=0)]
    for sample in [mechanism.sample(20_000), *parts]:
        assert stats.kstest(sample, cdf).pvalue > 1e-4 > stats.kstest(0.9 * sample, cdf).pvalue


def test_it_keeps_the_invariants_and_passes_its_audit(scenario):
    assert_invariants(scenario)
    assert not audit(scenario, 500).violated


def test_noise_that_has_no_parts_is_not_distributed(monkeypatch):
    monkeypatch.setattr(Laplace, "is_divisible", False)
    with pytest.raises(InputError, match="laplace noise has none"):
        budget(small({"privacy.noise": "distributed"}))
