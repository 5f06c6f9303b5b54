"""A user's mechanism and clipping rule."""

import dp_accounting
import numpy as np
import pytest
from support import GAUSSIAN, NO_NOISE, SMALL, digests, interrupt, small, with_gradients, write

import ddpsa_actors
from ddpsa_actors import InputError, budget
from ddpsa_actors.mechanisms import ClippingRule, Mechanism, PureMechanism
from ddpsa_actors.studies import resume_sweep, sweep
from ddpsa_actors.testing import check
from ddpsa_actors.threats import audit, probe

TOTAL = GAUSSIAN | {"privacy.epsilon_total": 2.0, "training.rounds": 20}
del TOTAL["privacy.noise_multiplier"]


class Normal(Mechanism):
    order = 2

    def __init__(self, size=1.0):
        self.size = size

    def draw(self, request):
        return request.sampled(lambda generator: self.size * generator.normal(size=request.length))


class ByEvent(Normal):
    def dp_event(self, level):
        return dp_accounting.GaussianDpEvent(level)


class ByCurve(Normal):
    def rdp_curve(self, level, orders):
        return orders / (2 * (self.size * level) ** 2)


class ByDistribution(Normal):
    def loss_distribution(self, level, sampling_rate, step):
        losses = dp_accounting.pld.privacy_loss_distribution
        return losses.from_gaussian_mechanism(level, sampling_prob=sampling_rate, value_discretization_interval=step)


class Logistic(PureMechanism):
    def draw(self, request):
        return request.sampled(lambda generator: generator.logistic(size=request.length))


class Halving(ClippingRule):
    def next_bounds(self, bounds, mean_votes):
        return bounds / 2


@pytest.mark.parametrize(("kind", "slack"), [(ByEvent, 1.005), (ByDistribution, 1.005), (ByCurve, 1.6)])
@pytest.mark.parametrize("rate", [1.0, 0.1])
@pytest.mark.long
def test_each_way_of_accounting_calibrates_like_the_built_in_gaussian(kind, slack, rate):
    scenario = small(TOTAL | {"training.sample_rate": rate})
    own, stock = budget(scenario, mechanism=kind), budget(scenario)
    assert 0.995 * stock.noise_multiplier < own.noise_multiplier < slack * stock.noise_multiplier
    assert (own.guaranteed, own.unverified, own.mechanism) == (False, [kind.__name__], kind.__name__)
    assert 1.99 < own.epsilon <= 2


def test_two_instances_are_not_taken_for_each_other():
    mechanism = ByCurve()
    first = budget(small(TOTAL), mechanism=mechanism).noise_multiplier
    mechanism.size = 2.0
    assert budget(small(TOTAL), mechanism=mechanism).noise_multiplier == pytest.approx(first / 2, 2e-3)


@pytest.mark.parametrize("noise", ["local", "central", "servers"])
@pytest.mark.long
def test_it_is_judged_by_what_it_declares_and_a_false_claim_is_refuted(noise):
    scenario = small({"privacy.noise": noise, "model.kind": "mlp"})
    own = {"mechanism": Logistic(), "clipping": Halving}
    assert check(scenario, examples=5, **own).violations == []
    assert probe(scenario, [["server-0"]], **own).unverified == ["Logistic", "Halving"]
    for whole_run in (False, True):
        honest, false = (
            audit(small(GAUSSIAN | {"privacy.noise": noise}), 1000, whole_run=whole_run, mechanism=ByEvent(size))
            for size in (1, 0.1)
        )
        assert (honest.violated, honest.guaranteed, false.violated) == (False, False, True)


def test_a_mechanism_that_draws_less_than_its_density_says_breaks_an_invariant():
    class Overstated(Logistic):
        def log_density(self, distance):
            return -distance / 4

    (violation,) = check(small({"model.kind": "mlp"}), examples=1, mechanism=Overstated).violations
    assert violation.invariant == "enough-noise"


def test_a_scenario_names_them_and_a_sweep_compares_them():
    write("in/mine.py", f"from {__name__} import Logistic, Halving")
    write(
        "in/s.toml",
        'extends = "paper-static"\n[clipping]\nmethod = "mine.py:Halving"\n[privacy]\nmechanism = "mine.py:Logistic"',
    )
    scenario, own = (
        ddpsa_actors.load_scenario("in/s.toml", {"training.rounds": 3}),
        {"mechanism": Logistic, "clipping": Halving},
    )
    interrupt(scenario, 1)
    result = ddpsa_actors.resume("run")
    assert result.digest == ddpsa_actors.run("paper-static", overrides={"training.rounds": 3}, **own).digest
    assert [each["watched"]["client-0"]["model"]["bound"] / scenario.clipping.bound for each in result.history] == [
        1,
        0.5,
        0.25,
    ]

    grid = SMALL | {"sweep": {"privacy.mechanism": ["laplace", "custom"]}}
    summary = sweep(grid, "out", mechanism=Logistic)
    assert [(run["privacy"]["mechanism"], run["privacy"]["guaranteed"]) for run in summary["runs"]] == [
        ("laplace", True),
        ("Logistic", False),
    ]
    assert digests(resume_sweep("out", mechanism=Logistic)) == digests(summary)
    with pytest.raises(InputError, match='list it there as "custom"'):
        sweep(SMALL | {"sweep": {"privacy.mechanism": ["laplace"]}}, "other", mechanism=Logistic)


def test_a_run_does_not_resume_with_another_mechanism():
    interrupt(small(GAUSSIAN), 1, mechanism=ByEvent())
    with pytest.raises(InputError, match="mechanism or clipping rule has changed"):
        ddpsa_actors.resume("run", mechanism=ByEvent(0.5))


def test_no_rule_can_leave_a_unit_longer_than_its_bound():
    class Greedy(ClippingRule):
        def factors(self, norms, bounds):
            return np.where(norms > 2, 1.0, np.nan)

    run = with_gradients([5, 1, -7], [0, 0, 1], NO_NOISE, clipping=Greedy)
    assert [run.updates[f"client-{each}", 1].exact.item() for each in (0, 1)] == pytest.approx([1, -1])


@pytest.mark.parametrize("unit", ["record", "client"])
def test_normalize_scales_every_unit_to_nearly_its_bound(unit):
    keys = NO_NOISE | {
        "clipping": {"method": "normalize", "bound": 2.0, "norm": "l2"},
        "privacy.unit": unit,
        "observe.invariants": True,
    }
    run = with_gradients(
        [[3, 4], [0.03, 0.04], [0, 0]],
        [0, 1, 2],
        keys | ({"training.local_learning_rate": 1.0} if unit == "client" else {}),
    )
    expected = [[6 / 5.01, 8 / 5.01], [1, 4 / 3], [0, 0]]
    np.testing.assert_allclose([run.updates[f"client-{each}", 1].exact for each in range(3)], expected)


class Unseeded(Logistic):
    def draw(self, request):
        return np.random.default_rng().normal(size=(1, request.length))


class Flat(Logistic):
    def draw(self, request):
        return np.zeros(request.length)


@pytest.mark.parametrize(
    ("keys", "own", "message"),
    [
        (GAUSSIAN, {"mechanism": Normal}, "No accountant gives an epsilon for Normal"),
        ({}, {"mechanism": ByEvent}, "is no PureMechanism"),
        ({"privacy.noise": "distributed"}, {"mechanism": Logistic}, "Logistic noise has none"),
        ({"clipping.norm": "l2"} | GAUSSIAN, {"mechanism": Logistic}, "scaled to an L1 bound"),
        ({}, {"mechanism": Unseeded}, "could not be replayed"),
        ({}, {"mechanism": Flat}, "a row of request.length"),
        ({}, {"mechanism": "laplace"}, "must be a subclass"),
        ({"clipping.method": "custom"}, {}, "must come from Python"),
    ],
)
def test_a_class_that_cannot_serve_is_refused(keys, own, message):
    with pytest.raises(InputError, match=message):
        ddpsa_actors.run(small(keys), **own)


@pytest.mark.parametrize("member", ["vote_share", "name", "reads_records"])
def test_a_method_in_place_of_an_attribute_is_refused(member):
    with pytest.raises(InputError, match=f"{member} is read and not called"):
        ddpsa_actors.run(small(), clipping=type("Mine", (ClippingRule,), {member: lambda self: 0.1}))


def test_a_rule_that_counts_its_rounds_is_refused_and_one_with_a_cache_is_not():
    class Counting(ClippingRule):
        rounds = 0

        def next_bounds(self, bounds, mean_votes):
            self.rounds += 1
            return bounds / (1 + 1 / self.rounds)

    class Caching(ClippingRule):
        def next_bounds(self, bounds, mean_votes):
            return bounds * vars(self).setdefault("factor", 0.5)

    with pytest.raises(InputError, match="Counting changes its own attributes"):
        ddpsa_actors.run(small(), clipping=Counting)
    assert ddpsa_actors.run(small(), clipping=Caching).digest == ddpsa_actors.run(small(), clipping=Halving).digest


def test_a_rule_that_moves_its_bounds_in_place_keeps_to_their_floor():
    class InPlace(ClippingRule):
        def next_bounds(self, bounds, mean_votes):
            bounds *= 1e-9
            return bounds

    assert ddpsa_actors.run(small(), clipping=InPlace).history[-1]["watched"]["client-0"]["model"][
        "bound"
    ] == pytest.approx(1e-7)
