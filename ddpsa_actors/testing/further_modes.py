"""Modes that the strategies draw only on request, so that no user's test meets them unasked."""

from contextlib import suppress

from hypothesis import strategies as st

from ddpsa_actors.errors import InputError
from ddpsa_actors.scenario.loading import Settings, load_scenario
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.budget import budget

_GAUSSIAN = {"privacy.noise_multiplier": 1.0, "privacy.delta": 1e-5, "clipping.method": "static"}
_CHOICES: list[list[Settings]] = [
    [
        _GAUSSIAN | {"privacy.mechanism": "skellam"},
        {"privacy.mechanism": "skellam", "privacy.noise_multiplier": 1.0, "privacy.delta": 1e-5},
        {"privacy.mechanism": "discrete-laplace", "privacy.epsilon_per_round": 1.0},
        _GAUSSIAN | {"privacy.mechanism": "gaussian", "privacy.bands": 3},
    ],
    [{"privacy.noise": "servers"}, {"privacy.noise": "servers", "privacy.colluding_servers": 0}],
    [{"clipping.method": "normalize"}, {"clipping.decay": 0.7}],
    [{"federation.cohorts": "cyclic"}],
    [{"training.local_steps": 2}],
    [{"sharing.bits": bits} for bits in (8, 13, 32, 63)],
    [{"defences.verify_sums": True}],
    [{"defences.same_model": True}],
]


@st.composite
def with_further_modes(draw: st.DrawFn, scenario: Scenario) -> Scenario:
    """Each drawn change is kept unless it is refused beside the others."""
    for choices in _CHOICES:
        if changes := draw(st.sampled_from([{}, *choices])):
            with suppress(InputError):
                changed = load_scenario(scenario, changes)
                budget(changed)
                scenario = changed
    return scenario
