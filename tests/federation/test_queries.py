"""A run with two unlike queries: the statistics of its columns, and then training."""

from dataclasses import replace

import dp_accounting
import numpy as np
import pytest
from support import GAUSSIAN, NO_NOISE, SCHEMES, Recording, crash, small, study

import ddpsa_actors
from ddpsa_actors.actors import Cast, Client, ClientSteps, ParameterServer, Server
from ddpsa_actors.simulation.assembly.data import split_for
from ddpsa_actors.testing import InvariantViolation, assert_invariants, check
from ddpsa_actors.threats import audit, probe

PS = "parameter-server"
PROTOCOLS = SCHEMES | {"secagg": {"sharing.scheme": "secagg", "sharing.threshold": 2}}
DROPOUTS = {"federation.clients": 8, "network.client_dropout": 0.2, "network.jitter_ms": 200}
ALL_ROWS = {"privacy.covers": "all-rows", "data.scale": "standard"}


class RecordingAll(Recording):
    _sees_every_sum = True


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_without_noise_the_first_sum_is_the_histogram_of_the_clients_that_got_through(protocol):
    scenario, everything, training = (
        small(PROTOCOLS[protocol] | DROPOUTS | NO_NOISE | ALL_ROWS),
        RecordingAll(),
        Recording(),
    )
    result, split = ddpsa_actors.run(scenario, observers=[everything, training]), split_for(scenario)
    assert [each.round for each in everything.outcomes] == [-1, -2, -3, 1, 2, 3]
    assert [each.round for each in training.outcomes] == [each["round"] for each in result.history] == [1, 2, 3]
    assert any(each.left_out for each in everything.outcomes[:3])
    first, owners = everything.outcomes[0], np.repeat([f"client-{n}" for n in range(8)], split.sizes)
    values = split.source.x[split.train[np.isin(owners, first.included)], 0]
    powers = np.histogram(np.log2(values), np.arange(-40, 61) - 0.5)[0]
    np.testing.assert_allclose(first.released[:101], [len(values), *powers], atol=1e-5)
    by_phase = [{type(each.message) for each in everything.mail if each.message.round * sign > 0} for sign in (1, -1)]
    assert by_phase[0] == by_phase[1]


@pytest.mark.parametrize("noise", ["local", "distributed", "central", "servers"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_invariants_hold_for_both_kinds_of_sum(protocol, noise):
    lacks = {"distributed": ["none"], "servers": ["none", "shamir", "secagg"]}
    if protocol in lacks.get(noise, ()):
        pytest.skip("these two do not go together")
    keys = PROTOCOLS[protocol] | DROPOUTS | GAUSSIAN | {"privacy.noise": noise, "federation.min_clients": 4}
    assert_invariants(small(keys | ALL_ROWS))


class ShortOfOneShare(Server):
    plays_every_sum = True

    def sum_of(self, clients):
        return super().sum_of(clients - {"client-0"} if self.round < 0 else clients)


class ReusesNoise(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            return super().noise(bounds, batch._replace(round=-1) if batch.round < 0 else batch)


class SkipsNoise(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            return super().noise(bounds, batch) * (batch.round > 0)


@pytest.mark.parametrize(
    ("cast", "invariant", "round"),
    [
        (Cast(server=ShortOfOneShare), "counted-once", -1),
        (Cast(ReusesNoise), "fresh-randomness", -2),
        (Cast(SkipsNoise), "enough-noise", -1),
    ],
)
def test_the_invariants_catch_a_flaw_that_only_the_statistics_have(cast, invariant, round):
    assert_invariants(small(GAUSSIAN), actors=cast)
    scenario = small(GAUSSIAN | ALL_ROWS | {"data.bounds": [0, 1], "data.samples": 30})
    with pytest.raises(InvariantViolation) as caught:
        assert_invariants(scenario, actors=cast)
    assert (caught.value.invariant, caught.value.round) == (invariant, round)
    assert check(scenario, examples=1, actors=cast).violations[0].invariant == invariant


def test_a_search_of_fault_schedules_on_a_table_breaks_no_invariant():
    assert not check(study(), examples=40).violations


def test_a_class_that_was_written_for_gradients_leaves_the_statistics_alone():
    class TakesSigns(ParameterServer):
        def release(self, total):
            super().release(np.sign(total))

    counts = []
    for kind in (ParameterServer, TakesSigns, type("Everywhere", (TakesSigns,), {"plays_every_sum": True})):
        ddpsa_actors.run(small(ALL_ROWS), observers=[seen := RecordingAll()], actors=Cast(parameter_server=kind))
        counts.append(seen.outcomes[0].released[0])
    assert counts[0] == counts[1] > counts[2] == 1


def test_no_two_releases_have_the_same_draws_even_in_a_users_own_stream():
    draws = []

    class Drawing(Client):
        class steps(ClientSteps):
            def noise(self, bounds, batch):
                if 0 in batch.clients:
                    draws.append((batch.round, self.setup.streams.generator("mine", 0, batch.round).random()))
                return super().noise(bounds, batch)

    ddpsa_actors.run(small(ALL_ROWS | {"training.local_steps": 2}), actors=Cast(Drawing))
    rounds, numbers = zip(*draws, strict=True)
    assert rounds == (-1, -2, -3, 1, 1, 2, 2, 3, 3)
    assert len(set(numbers)) == 9


def test_an_aborted_round_has_a_name_and_is_charged_but_makes_no_new_version():
    recording = Recording()
    result = ddpsa_actors.run(small(ALL_ROWS | {"faults": [crash("server-0", [2])]}), observers=[recording])
    assert [(each.round, each.weights_version) for each in recording.outcomes] == [(1, 1), (2, 1), (3, 2)]
    assert result.privacy.epsilon == pytest.approx(3 / 0.8)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_epsilon_is_dp_accountings_composition_of_the_unlike_releases(protocol):
    scenario = small(PROTOCOLS[protocol] | GAUSSIAN | ALL_ROWS | {"training.sample_rate": 0.25})
    result = ddpsa_actors.run(scenario)
    multiplier = result.summary["sums"][0]["noise"] / 3  # Three clients add noise for the count and two columns.

    def composed(sums, rounds):
        accountant = dp_accounting.pld.PLDAccountant()
        step = dp_accounting.PoissonSampledDpEvent(0.25, dp_accounting.GaussianDpEvent(2.0))
        for event, count in ((dp_accounting.GaussianDpEvent(multiplier), sums), (step, rounds)):
            accountant.compose(event, count) if count else None
        return accountant.get_epsilon(1e-5)

    assert result.privacy.guaranteed
    assert result.privacy.epsilon == result.privacy.curve[-1][1] == pytest.approx(composed(3, 3), rel=1e-3)
    assert result.privacy.epsilon > 1.03 * max(composed(0, 3), composed(3, 0))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_probe_judges_both_kinds_of_sum(protocol):
    servers = [] if protocol in ("none", "secagg") else ["server-0", "server-1", "server-2"]
    everyone = [PS, *servers, *[f"client-{n}" for n in range(1, 8) if protocol == "secagg"]]
    coalitions = [{"members": [PS, *servers[:1]]}, {"members": everyone}, {"members": everyone, "from_round": 2}]
    keys = PROTOCOLS[protocol] | DROPOUTS | GAUSSIAN | {"coalitions": coalitions, "probe.trials": 50}
    (few, many, late), (_, many_alone, late_alone) = (probe(small(keys | each)).coalitions for each in (ALL_ROWS, {}))
    assert (few.learns, many.learns) == ("updates" if protocol == "none" else "aggregate", "updates")
    assert many.updates_reconstructed > many_alone.updates_reconstructed > 0
    assert many.largest_error < 1e-5
    assert many.epsilon == pytest.approx(ddpsa_actors.run(small(GAUSSIAN | ALL_ROWS)).privacy.epsilon)
    aside = dict.fromkeys(("epsilon", "game", "largest_error"))
    assert replace(late, **aside) == replace(late_alone, **aside)


def test_the_probe_catches_a_leak_that_only_the_statistics_have():
    class NarrowMasks(Client):
        class steps(ClientSteps):
            def share(self, encoded, scheme, batch):
                words = self.setup.streams.words("mask", batch.clients, batch.round, scheme.random_words)
                return scheme.split(encoded, words % np.uint64(2**12) if batch.round < 0 else words)

    keys = {"coalitions": [{"members": ["server-2"]}], "probe.trials": 20}
    learned = [probe(small(keys | each), actors=Cast(NarrowMasks)).coalitions[0].learns for each in ({}, ALL_ROWS)]
    assert learned == ["nothing", "updates"]


class HalfTheNoise(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            noise = super().noise(bounds, batch)
            return noise if self.setup.query.name == "training" else (noise / 2).astype(noise.dtype)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"privacy.noise": "local", "privacy.mechanism": "laplace", "privacy.delta": 0},
        pytest.param({"privacy.mechanism": "skellam", "sharing.bits": 16}, marks=pytest.mark.long),
        pytest.param({"sharing.scheme": "secagg", "sharing.threshold": 2}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_the_audit_tests_the_statistics_and_catches_a_twin_with_half_their_noise(keys):
    scenario = study(keys=keys | {"privacy.epsilon_total": 1.0})
    honest, twin = (audit(scenario, 3000, actors=Cast(each)).summary for each in (Client, HalfTheNoise))
    assert [honest[each]["verdict"] for each in ("statistics", "evaluation")] == ["consistent"] * 2
    assert (twin["statistics"]["verdict"], twin["violated"], honest["violated"]) == ("violated", True, False)
    assert twin["verdict"] != "violated"


@pytest.mark.parametrize("noise", ["central", "servers"])
def test_the_audit_reaches_the_claim_on_statistics_whose_noise_no_client_adds(noise):
    found = audit(study(keys={"privacy.noise": noise}), 3000).summary["statistics"]
    assert 0.75 * found["claimed_mu"] < found["mu_lower_bound"] < found["claimed_mu"]
