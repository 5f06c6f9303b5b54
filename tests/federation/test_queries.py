"""A run with two unlike queries: a histogram of the first feature, and then training."""

import threading
from dataclasses import dataclass, replace

import dp_accounting
import numpy as np
import pytest
from support import GAUSSIAN, NO_NOISE, SCHEMES, Recording, crash, small

from ddpsa_actors import Interrupted, Observer
from ddpsa_actors.actors import Cast, Client, ClientSteps, Server
from ddpsa_actors.federation.query import Statistic
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.statement import statement_of
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.simulation.judging import judge
from ddpsa_actors.simulation.preparation import prepare_learning
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.storage.runs import Attachments, Run, run_as_begun
from ddpsa_actors.testing import InvariantViolation
from ddpsa_actors.threats.probing import probe_with

BINS, PS = 8, "parameter-server"
PROTOCOLS = SCHEMES | {"secagg": {"sharing.scheme": "secagg", "sharing.threshold": 2}}
DROPOUTS = {"federation.clients": 8, "network.client_dropout": 0.2, "network.jitter_ms": 200}


@dataclass(frozen=True)
class Histogram(Statistic):
    def contributions(self, x, y):
        return np.eye(self.length)[(x[:, 0].numpy() * self.length).astype(int)]


HISTOGRAM = Histogram("histogram", BINS, bound=1.0, noise_multiplier=5.0, rounds=2)
SUPPLIED = Supplied(statistics=[HISTOGRAM])


class RecordingAll(Recording):
    _sees_every_sum = True


def simulated(keys, *observers, supplied=SUPPLIED):
    scenario = small(keys)
    simulation = Simulation(scenario, prepare_learning(scenario, supplied), observers)
    run_blocking(simulation.run)
    return simulation


def counts_of(simulation, clients):
    dataset = simulation.learning.problem.dataset
    first = np.concatenate([dataset.train.x[dataset.rows_of(int(each[7:]))][:, 0] for each in clients])
    return np.histogram(first, BINS, (0, 1))[0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_without_noise_the_sum_is_the_histogram_of_the_clients_that_got_through(protocol):
    keys, everything, training = PROTOCOLS[protocol] | DROPOUTS | NO_NOISE, RecordingAll(), Recording()
    simulation = simulated(keys, everything, training)
    assert [each.round for each in everything.outcomes] == [-2, -1, 1, 2, 3]
    assert [each.round for each in training.outcomes] == [1, 2, 3]
    assert any(each.left_out for each in everything.outcomes[:2])
    for outcome in everything.outcomes[:2]:
        np.testing.assert_allclose(simulation.statistics[outcome.round], counts_of(simulation, outcome.included))
    assert simulation.digest == simulated(keys, supplied=Supplied()).digest
    assert {type(each.message) for each in everything.mail} == set(simulation.setup.protocol.messages)


def test_a_contribution_is_clipped_by_unit_and_one_that_is_not_finite_counts_as_zero():
    class Awkward(Statistic):
        def contributions(self, x, y):
            return np.array([[3.0, 1.0], [0.25, 0.0], [np.nan, 1.0], [1e200, 1e200]])

    def total(keys):
        supplied = Supplied(statistics=[Awkward("awkward", 2, 1.0, 1.0)])
        return simulated(NO_NOISE | keys, supplied=supplied).statistics[-1].tolist()

    assert total({}) == pytest.approx([3 * (0.75 + 0.25), 3 * 0.25])
    by_client = simulated(NO_NOISE | {"privacy.unit": "client"}).statistics[-1]
    assert by_client.sum() == pytest.approx(3)


@pytest.mark.parametrize("noise", ["local", "distributed", "central", "servers"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_invariants_hold_for_both_kinds_of_sum(protocol, noise):
    lacks = {"distributed": ["none"], "servers": ["none", "shamir", "secagg"]}
    if protocol in lacks.get(noise, ()):
        pytest.skip("these two do not go together")
    keys = PROTOCOLS[protocol] | DROPOUTS | GAUSSIAN | {"privacy.noise": noise, "federation.min_clients": 4}
    judge(scenario := small(keys), prepare_learning(scenario, SUPPLIED), None, ())


class ShortOfOneShare(Server):
    def sum_of(self, clients):
        return super().sum_of(clients - {"client-0"} if self.round < 0 else clients)


class ReusesNoise(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            return super().noise(bounds, batch._replace(round=-2) if batch.round < 0 else batch)


class SkipsNoise(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            return super().noise(bounds, batch) * (batch.round > 0)


@pytest.mark.parametrize(
    ("cast", "invariant", "round"),
    [
        (Cast(server=ShortOfOneShare), "counted-once", -2),
        (Cast(ReusesNoise), "fresh-randomness", -1),
        (Cast(SkipsNoise), "enough-noise", -2),
    ],
)
def test_the_invariants_catch_a_flaw_that_only_the_histogram_has(cast, invariant, round):
    scenario = small(GAUSSIAN)
    judge(scenario, prepare_learning(scenario, Supplied()), cast, ())
    with pytest.raises(InvariantViolation) as caught:
        judge(scenario, prepare_learning(scenario, SUPPLIED), cast, ())
    assert (caught.value.invariant, caught.value.round) == (invariant, round)


def test_no_two_releases_have_the_same_draws_even_in_a_users_own_stream():
    draws = []

    class Drawing(Client):
        class steps(ClientSteps):
            def noise(self, bounds, batch):
                draws.extend(
                    (batch.round, self.setup.streams.generator("mine", 0, batch.round).random())
                    for each in batch.clients
                    if not each
                )
                return super().noise(bounds, batch)

    scenario = small({"training.local_steps": 2})
    run_blocking(Simulation(scenario, prepare_learning(scenario, SUPPLIED), actors=Cast(Drawing)).run)
    rounds, numbers = zip(*draws, strict=True)
    assert rounds == (-2, -1, 1, 1, 2, 2, 3, 3)
    assert len(set(numbers)) == 8


def test_an_aborted_round_has_a_name_and_is_charged_but_makes_no_new_version():
    recording = RecordingAll()
    simulation = simulated({"faults": [crash("server-0", [2])]}, recording)
    assert [(each.round, each.weights_version) for each in recording.outcomes[2:]] == [(1, 1), (2, 1), (3, 2)]
    assert simulation.ledger.rounds_charged("client-0") == (2, 3)
    assert statement_of(simulation.ledger).epsilon == pytest.approx(2 / 5 + 3)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_epsilon_is_dp_accountings_composition_of_the_unlike_releases(protocol):
    simulation = simulated(PROTOCOLS[protocol] | DROPOUTS | GAUSSIAN | {"training.sample_rate": 0.25})

    def composed(histograms, rounds):
        accountant = dp_accounting.pld.PLDAccountant()
        step = dp_accounting.PoissonSampledDpEvent(0.25, dp_accounting.GaussianDpEvent(2.0))
        for event, count in ((dp_accounting.GaussianDpEvent(5.0), histograms), (step, rounds)):
            accountant.compose(event, count) if count else None
        return accountant.get_epsilon(1e-5)

    statement = statement_of(simulation.ledger)
    assert statement.guaranteed
    assert statement.epsilon == statement.curve[-1][1] == pytest.approx(composed(2, 3), rel=1e-3)
    assert statement.epsilon > 1.05 * max(composed(0, 3), composed(2, 0))
    for client, account in simulation.ledger.by_client().items():
        assert account["epsilon"] == pytest.approx(composed(*simulation.ledger.rounds_charged(client)), rel=1e-3)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_probe_judges_both_kinds_of_sum(protocol):
    servers = [] if protocol in ("none", "secagg") else ["server-0", "server-1", "server-2"]
    everyone = [PS, *servers, *[f"client-{n}" for n in range(1, 8) if protocol == "secagg"]]
    coalitions = [{"members": [PS, *servers[:1]]}, {"members": everyone}, {"members": everyone, "from_round": 2}]
    scenario = small(PROTOCOLS[protocol] | DROPOUTS | GAUSSIAN | {"coalitions": coalitions, "probe.trials": 50})
    (few, many, late), (_, many_alone, late_alone) = (
        probe_with(scenario, each).coalitions for each in (SUPPLIED, Supplied())
    )
    assert (few.learns, many.learns) == ("updates" if protocol == "none" else "aggregate", "updates")
    assert many.updates_reconstructed > many_alone.updates_reconstructed > 0
    assert many.largest_error < 1e-8
    assert many.epsilon == pytest.approx(statement_of(simulated(GAUSSIAN).ledger).epsilon)
    assert replace(late, epsilon=None, game=None) == replace(late_alone, epsilon=None, game=None)


def test_the_probe_catches_a_leak_that_only_the_histogram_has():
    class NarrowMasks(Client):
        class steps(ClientSteps):
            def share(self, encoded, scheme, batch):
                words = self.setup.streams.words("mask", batch.clients, batch.round, scheme.random_words)
                return scheme.split(encoded, words % np.uint64(2**24) if batch.round < 0 else words)

    scenario = small({"coalitions": [{"members": ["server-2"]}], "probe.trials": 20})
    learned = [
        probe_with(scenario, each, actors=Cast(NarrowMasks)).coalitions[0].learns for each in (Supplied(), SUPPLIED)
    ]
    assert learned == ["nothing", "updates"]


class StopsAfter(Observer):
    _sees_every_sum = True

    def __init__(self, round):
        self.round, self.event = round, threading.Event()

    def round_ended(self, record):
        if record["round"] == self.round:
            self.event.set()


@pytest.mark.parametrize("round", [-2, -1, 1])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_resume_between_any_two_sums_gives_the_unbroken_run(protocol, round):
    scenario = small(PROTOCOLS[protocol] | DROPOUTS | GAUSSIAN | {"network.duplicate": 0.3, "network.jitter_ms": 700})
    whole, folder, stopper = Run(scenario, Attachments(SUPPLIED)), RunFolder("run"), StopsAfter(round)
    expected = run_blocking(whole.in_memory)
    stopped = Run(scenario, Attachments(SUPPLIED, [stopper], stop=stopper.event))
    with pytest.raises(Interrupted):
        run_blocking(lambda: stopped.start_in(folder, tuple))
    resumed = run_as_begun(folder, folder.load(), lambda scenario: Attachments(SUPPLIED), "resume")
    found = run_blocking(lambda: resumed.resume_in(folder, folder.load()))
    for part in ("digest", "privacy", "traffic", "history"):
        assert getattr(found, part) == getattr(expected, part)
    np.testing.assert_equal(resumed.simulation.statistics, whole.simulation.statistics)
