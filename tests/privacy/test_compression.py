"""Compression shortens what is sent, and no compressor weakens the guarantee."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import (
    GAUSSIAN,
    NO_NOISE,
    SCHEMES,
    SMALL,
    UNPROTECTED,
    cheat,
    crash,
    interrupt,
    recorded,
    small,
    with_gradients,
    write,
)

from ddpsa_actors import InputError, RunError, budget, resume, run
from ddpsa_actors.actors import Cast, Client, ClientSteps
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.mechanisms import Compressor
from ddpsa_actors.simulation.preparation import prepare_learning
from ddpsa_actors.studies import report, sweep
from ddpsa_actors.threats import audit, probe

CLIENT = {"privacy.unit": "client", "training.local_learning_rate": 1.0}
MLP = {"model.kind": "mlp", "model.hidden": [10]}
PARAMETERS = 41
SKELLAM = GAUSSIAN | {"privacy.mechanism": "skellam"}
BUILT_IN = "random-k", "count-sketch"


def compressed(method, keep=0.25):
    return {"compression.method": method, "compression.keep": keep}


class FirstHalf(Compressor):
    def length(self, parameters):
        return parameters // 2

    def compress(self, update, round, state):
        return update[: len(update) // 2]

    def expand(self, total, round, state):
        return np.pad(total, (0, self.parameters - len(total)))


class Thousandfold(FirstHalf):
    def compress(self, update, round, state):
        return 1000 * super().compress(update, round, state)


class Feedback(FirstHalf):
    def compress(self, update, round, state):
        state["total"] = state.get("total", 0) + update
        return super().compress(state["total"], round, state)

    def expand(self, total, round, state):
        state["mean"] = (state.get("mean", 0) + total) / 2
        return super().expand(state["mean"], round, state)


@pytest.mark.parametrize("method", BUILT_IN)
@pytest.mark.parametrize("unit", ["record", "client"])
def test_expanding_is_unbiased_and_the_map_is_fresh_each_round(method, unit):
    gradients, rounds = np.random.default_rng(0).normal(size=(2, 12)), 600
    keys = UNPROTECTED | compressed(method) | {"training.rounds": rounds, "training.optimizer": "sgd"}
    keys |= {"training.learning_rate": 1.0} | (CLIENT if unit == "client" else {})
    steps = -np.diff([each.weights for each in with_gradients(gradients, [0, 1], keys).outcomes], axis=0)
    errors = steps.std(axis=0) / math.sqrt(rounds)
    assert (np.abs(steps.mean(axis=0) - gradients.mean(axis=0)) < 4 * errors).all()
    assert len(np.unique(steps.round(6), axis=0)) > rounds / 4


@pytest.mark.parametrize("method", BUILT_IN)
def test_a_built_in_compressor_is_linear_and_the_same_for_all_clients(method):
    one, other = np.random.default_rng(0).normal(size=(2, 12))
    updates = with_gradients([one, other, one + 2 * other], [0, 1, 2], UNPROTECTED | compressed(method)).updates
    first, second, third = (updates[f"client-{index}", 2].exact for index in range(3))
    assert np.allclose(first + 2 * second, third)
    assert len(first) == 3


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("noise", ["local", "distributed", "central", "servers"])
@pytest.mark.parametrize("keys", [GAUSSIAN, SKELLAM | {"sharing.bits": 16}], ids=["wide", "narrow"])
def test_it_goes_with_every_scheme_placement_and_ring(scheme, noise, keys):
    keys = MLP | CLIENT | keys | SCHEMES[scheme] | {"privacy.noise": noise, "observe.invariants": True}
    if scheme == "none":
        keys.pop("sharing.bits", None)
    if (scheme, noise) in {("none", "distributed"), ("none", "servers"), ("shamir", "servers")}:
        return
    short, whole = run(small(keys | compressed("count-sketch"))), budget(small(keys))
    long_shares = {"seeded": 1, "none": 1}.get(scheme, 3)
    assert short.traffic.values_per_client_round == long_shares * math.ceil(PARAMETERS / 4)
    assert (short.privacy.guaranteed, short.privacy.epsilon) == (True, whole.epsilon)


def test_bytes_and_link_times_shrink():
    keys = MLP | {"sharing.scheme": "none", "devices": [{"share": 1.0, "uplink_mbps": 0.1}]}
    short, whole = run(small(keys | compressed("random-k"))), run(small(keys))
    for result, values in ((short, 11), (whole, PARAMETERS)):
        assert result.traffic.bytes_by_link["client>parameter-server"] == 9 * (16 + 8 * values)
    saved = 3 * 8 * 8 * (PARAMETERS - 11) / 0.1e6
    assert whole.timing.virtual_seconds - short.timing.virtual_seconds == pytest.approx(saved)


def test_quantile_votes_are_not_compressed():
    keys = MLP | CLIENT | compressed("count-sketch") | {"clipping.method": "private-quantile"}
    update = recorded(keys | {"observe.invariants": True}).updates["client-0", 1]
    assert len(update.exact) == 11 + 1
    assert abs(update.exact[-1]) == 0.5


def test_a_compressor_that_multiplies_by_a_thousand_moves_the_sum_by_one_bound():
    gradients, keys = np.random.default_rng(0).normal(size=(3, 8)), CLIENT | GAUSSIAN | {"clipping.bound": 0.5}
    present, absent = (
        with_gradients(gradients * [[scale], [1], [1]], [0, 1, 2], keys, compressor=Thousandfold) for scale in (1, 0)
    )
    assert np.linalg.norm(present.outcomes[0].total - absent.outcomes[0].total) == pytest.approx(0.5, rel=1e-6)
    assert present.result.privacy.guaranteed


class StretchesAfterClipping(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            return super().noise(bounds, batch) / 1000


def test_the_audit_finds_that_compressor_consistent_and_its_control_not():
    scenario = small(MLP | CLIENT | GAUSSIAN)
    found = audit(scenario, 2000, compressor=Thousandfold)
    assert (found.worst_case.verdict, found.own_data.verdict, found.guaranteed) == ("consistent", "consistent", True)
    assert found.own_data.mu_lower_bound > found.claimed_mu / 2
    assert audit(scenario, 2000, compressor=Thousandfold, actors=Cast(StretchesAfterClipping)).violated
    assert not audit(small(MLP | GAUSSIAN | compressed("random-k")), 500, whole_run=True).violated


def test_a_clients_state_advances_only_when_it_takes_its_update():
    keys = UNPROTECTED | CLIENT | {"training.rounds": 4, "faults": [crash("client-1", [2, 3])]}
    updates = with_gradients(np.ones((3, 4)), [0, 1, 2], keys, compressor=Feedback).updates
    assert [updates[f"client-{index}", 4].exact.tolist() for index in range(3)] == [[4, 4], [2, 2], [4, 4]]


def test_each_party_has_its_own_copy_and_its_own_draws():
    class Counts(FirstHalf):
        calls = []  # noqa: RUF012

        def compress(self, update, round, state):
            self.calls.append(round)
            return [len(self.calls), self.public(round).random(), self.private(round).random()]

    updates = with_gradients(np.ones((2, 6)), [0, 1], UNPROTECTED | CLIENT, compressor=Counts).updates
    one, other, earlier = (updates[key].exact for key in (("client-0", 3), ("client-1", 3), ("client-0", 2)))
    assert (one == other).tolist() == [True, True, False]
    assert (one[0], Counts.calls) == (3, [])
    assert (one != earlier).all()


@pytest.mark.parametrize("place", ["in a tensor", "in an object", "by the class's name", "in a new attribute"])
def test_what_a_compressor_keeps_on_its_class_is_each_clients_own(place):
    class Residual(FirstHalf):
        tensor, notes, total = torch.zeros(3, dtype=torch.float64), SimpleNamespace(total=0), 0

        def compress(self, update, round, state):
            self.tensor += torch.from_numpy(update[:3])
            self.notes.total, Residual.total = self.notes.total + update[:3], Residual.total + update[:3]
            type(self).late = getattr(self, "late", 0) + update[:3]
            places = {"in a tensor": self.tensor, "in an object": self.notes.total, "in a new attribute": self.late}
            return places.get(place, Residual.total).tolist()

    updates = with_gradients([[1] * 6, [10] * 6], [0, 1], UNPROTECTED | CLIENT, compressor=Residual).updates
    assert [updates[f"client-{client}", 3].exact[0] for client in (0, 1)] == [3, 30]
    assert (Residual.total, Residual.tensor.any(), hasattr(Residual, "late")) == (0, False, False)


class Sign(FirstHalf):
    def compress(self, update, round, state):
        return np.where(super().compress(update, round, state) >= 0, 1.0, -1.0)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({}, {"compressor": Sign}),
        ({}, {"penalty": lambda model: model.weight.square().sum()}),
        ({"clipping.method": "private-quantile"}, {}),
        ({"clipping.method": "private-quantile", "sharing.bits": 16} | SKELLAM, {"compressor": Sign}),
    ],
)
def test_a_client_without_rows_contributes_exact_zeros(keys, options, steps):
    x, owners = np.random.default_rng(0).normal(size=(24, 3)), np.arange(24) // 2
    keys = CLIENT | GAUSSIAN | {"data.partition": "column", "data.split": [0.4, 0.3, 0.3]} | keys
    keys |= {"training.local_steps": steps, "observe.invariants": True, "observe.clients": ["client-0", "client-1"]}
    found = recorded(keys, data=(x, x[:, 0], owners), **options)
    sizes = prepare_learning(small(keys), Supplied(data=(x, x[:, 0], owners))).problem.dataset.sizes
    assert [bool(found.updates[f"client-{client}", 2].exact.any()) for client in range(12)] == (sizes > 0).tolist()
    assert 0 in sizes


@pytest.mark.parametrize("keys", [{}, {"federation.clients_per_round": 2}, cheat("client-1", "scale", rounds=[2, 5])])
def test_state_survives_a_resume(keys):
    scenario = small(MLP | CLIENT | {"training.rounds": 6} | keys)
    interrupt(scenario, 3, compressor=Feedback)
    with pytest.raises(InputError, match="compressor has changed"):
        resume("run", compressor=FirstHalf)
    assert resume("run", compressor=Feedback).digest == run(scenario, compressor=Feedback).digest
    assert run(scenario, compressor=Feedback).digest != run(scenario, compressor=FirstHalf).digest


@pytest.mark.long
def test_workers_give_the_same_digest():
    scenario = small(MLP | CLIENT | {"faults": [crash("client-1", [2])]})
    assert run(scenario, compressor=Feedback, workers=1).digest == run(scenario, compressor=Feedback).digest


IN_A_FILE = """
import numpy as np
from ddpsa_actors.mechanisms import Compressor
class Every(Compressor):
    def length(self, parameters): return -(-parameters // self.options["nth"])
    def compress(self, update, round, state): return update[:: self.options["nth"]]
    def expand(self, total, round, state): return total.repeat(self.options["nth"])[: self.parameters]
"""


def test_a_sweep_varies_the_options_of_a_class_in_a_file_and_plots_accuracy_against_bytes():
    keys = MLP | CLIENT | {"compression.method": f"{write('mine.py', IN_A_FILE)}:Every"}
    found = sweep(SMALL | {"sweep": {"compression.options.nth": [1, 4]}}, "out", overrides=keys)
    assert [run["metrics"]["values_per_client_round"] for run in found["runs"]] == [3 * 41, 3 * 11]
    assert [run["privacy"]["guaranteed"] for run in found["runs"]] == [True, True]
    assert (report("out").parent / "figures/accuracy-against-bytes.svg").exists()


@pytest.mark.parametrize("method", ["compress", "expand"])
def test_a_wrong_length_names_the_compressor(method):
    kind = type("Short", (FirstHalf,), {method: lambda self, values, round, state: values[:1]})
    with pytest.raises(RunError, match=rf"Short\.{method} returned an array of shape \(1,\)"):
        run(small(MLP | CLIENT), compressor=kind)


def test_a_compressed_update_that_is_not_finite_counts_as_zero_and_is_reported():
    class Divides(FirstHalf):
        def compress(self, update, round, state):
            return 1 / update[:2]

    found = with_gradients([[0, 1, 1, 1], [4, 4, 1, 1]], [0, 1], NO_NOISE | CLIENT, compressor=Divides)
    assert found.outcomes[0].total.tolist() == [0.25, 0.25]
    assert any("Divides returned 3 compressed updates that were not finite" in each for each in found.result.warnings)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (compressed("count-sketch"), {}, "can stretch a record's clipped gradient"),
        ({}, {"compressor": FirstHalf}, "can stretch a record's clipped gradient"),
        (compressed("random-k") | {"training.local_steps": 2}, {}, "each local step adds its noise"),
        (compressed("random-k") | CLIENT | {"clipping.per": "layer"}, {}, "takes one bound"),
        ({"compression.method": "random-k"}, {}, "compression.keep is required"),
        ({"compression.keep": 0.5}, {}, "has no effect"),
        (CLIENT, {"compressor": Compressor}, "must define compress"),
        (CLIENT, {"compressor": len}, "must be a subclass"),
        (MLP | compressed("random-k", 0.01) | {"clipping.per": "tensor"}, {}, "too few for 4 clipping groups"),
    ],
)
def test_what_has_no_meaning_is_refused(keys, options, message):
    for function in (run, budget):
        with pytest.raises(InputError, match=message):
            function(SMALL, overrides=keys, **options)


def test_without_noise_records_may_take_any_compressor():
    result = run(SMALL, overrides=MLP | NO_NOISE | {"observe.invariants": True}, compressor=Thousandfold)
    assert result.traffic.values_per_client_round == 3 * 20


def test_the_probe_works_and_an_attack_that_cannot_says_so():
    keys = MLP | compressed("random-k", 0.5) | {"probe.attacks": ["inversion", "membership"], "probe.trials": 50}
    servers = ["server-0", "server-1", "server-2"]
    few, every = probe(small(keys), [servers[:2], servers]).coalitions
    assert (few.learns, every.learns, every.largest_error < 1e-9) == ("nothing", "updates", True)
    assert (every.attacks["inversion"]["score"], 0 < every.attacks["membership"]["score"] < 1) == (None, True)
    assert "cannot work under random-k" in every.attacks["inversion"]["reason"]
