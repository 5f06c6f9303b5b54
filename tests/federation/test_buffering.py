"""Buffered rounds, against synchronous ones and against a plain loop."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from scipy.linalg import toeplitz
from scipy.stats import chisquare
from support import GAUSSIAN, NO_NOISE, SCHEMES, UNPROTECTED, crash, interrupt, recorded, small, study, with_gradients
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.actors import BufferingParameterServer, BufferingServer, Cast, Client, ParameterServer
from ddpsa_actors.actors.messages import BufferRequest, Declines, GlobalModel, PlainUpdate, ShareSum
from ddpsa_actors.studies import sweep
from ddpsa_actors.testing import assert_invariants, buffered_federations, check, troubled
from ddpsa_actors.threats import audit, probe

PHONES = [
    {"name": "fast", "share": 0.5, "ms_per_record": 5},
    {"name": "slow", "share": 0.5, "ms_per_record": 40, "uplink_mbps": 0.1},
]
BUFFERED = {"federation.clients": 12, "federation.buffer": 3, "federation.concurrency": 9, "training.rounds": 20}
BUFFERED |= {"devices": PHONES, "network.jitter_ms": 30, "federation.deadline_ms": 3000}
NOISES = {"local": {}, "central": {"privacy.noise": "central"}, "servers": {"privacy.noise": "servers"}}
BANDS = {"privacy.bands": 4}


def pairs():
    return [
        pytest.param(SCHEMES[scheme] | NOISES[noise], id=f"{scheme}-{noise}")
        for scheme in SCHEMES
        for noise in NOISES
        if noise != "servers" or scheme in ("additive", "seeded")
    ]


@pytest.mark.parametrize("unit", ["record", "client"])
@pytest.mark.parametrize("keys", pairs())
def test_with_a_buffer_of_the_whole_cohort_it_is_the_synchronous_run(keys, unit):
    keys = keys | GAUSSIAN | {"federation.clients": 10, "training.rounds": 6, "privacy.unit": unit}
    keys |= {"devices": [{"share": 1.0, "ms_per_record": 3}], "network.jitter_ms": 10}
    buffered = {"federation.buffer": 4, "federation.concurrency": 4, "federation.max_participations": 6}
    one, other = recorded(keys | buffered), recorded(keys | {"federation.clients_per_round": 4})
    np.testing.assert_allclose(one.outcomes[-1].weights, other.outcomes[-1].weights, rtol=0, atol=1e-12)
    assert [each["staleness"] for each in one.result.history] == [[0] * 4] * 6


def fedbuff_from_the_paper(weights, data, events, size, steps, local_rate, server_rate):
    """Algorithms 1 and 2. Each event is a client that takes the model, or whose update arrives."""
    taken, buffer, count, version = {}, 0, 0, 0
    for kind, client in events:
        if kind == "takes":
            taken[client] = weights, version
            continue
        (start, since), (x, y) = taken.pop(client), data[client]
        own = start
        for _ in range(steps):
            own = own - local_rate * 2 * x.T @ (x @ own - y) / len(x)
        buffer, count = buffer + (start - own) / np.sqrt(1 + version - since), count + 1
        if count == size:
            weights, buffer, count, version = weights - server_rate * buffer / size, 0, 0, version + 1
            yield weights


@pytest.mark.parametrize(("scheme", "tolerance"), [("none", 1e-12), ("additive", 1e-3), ("shamir", 1e-3)])
def test_without_noise_it_equals_a_plain_event_loop(scheme, tolerance):
    generator = np.random.default_rng(0)
    data = [(x := generator.normal(size=(10, 4)), x @ generator.normal(1, 1, 4)) for _ in range(12)]
    model = nn.Linear(4, 1, bias=False, dtype=torch.float64)
    keys = BUFFERED | UNPROTECTED | SCHEMES[scheme] | {"privacy.unit": "client", "data.split": [1, 0, 0]}
    keys |= {"training.optimizer": "sgd", "training.learning_rate": 0.7, "training.local_steps": 3}
    keys |= {"federation.max_participations": 20} | ({} if scheme == "none" else {"network.jitter_ms": 0})
    run = recorded(keys, model=model, data=[tuple(map(torch.tensor, each)) for each in data])
    if scheme == "none":  # Nothing of the run's own account of its sums is used.
        timed = [(each.sent_at, 1, "takes", each.recipient) for each in run.messages(GlobalModel)]
        timed += [(each.arrives_at, 0, "arrives", each.sender) for each in run.messages(PlainUpdate)]
    else:  # An update reaches the paper's server when its sum is asked for.
        timed = [(each.sent_at, 1, "takes", each.recipient) for each in run.messages(GlobalModel)]
        asked = {each.message: each.sent_at for each in run.messages(BufferRequest)}
        timed += [(time, 0, "arrives", name) for each, time in asked.items() for name in each.clients]
    events = [(kind, int(name[7:])) for _, _, kind, name in sorted(timed, key=lambda each: each[:2])]
    expected = list(fedbuff_from_the_paper(model.weight.detach().numpy()[0], data, events, 3, 3, 0.1, 0.7))
    np.testing.assert_allclose([each.weights for each in run.outcomes], expected[:20], rtol=0, atol=tolerance)
    assert max(max(each["staleness"]) for each in run.result.history) > 3


@pytest.mark.parametrize("keys", pairs())
def test_each_pair_keeps_the_invariants_and_resumes(keys):
    keys = BUFFERED | GAUSSIAN | keys | {"network.loss": 0.03, "network.duplicate": 0.1, "observe.invariants": True}
    keys |= BANDS if "privacy.noise" in keys else {"training.sample_rate": 0.5}
    whole = ddpsa_actors.run(scenario := small(keys | {"federation.max_participations": 20}))
    interrupt(scenario, 7)
    resumed = ddpsa_actors.resume("run")
    assert (resumed.digest, resumed.history) == (whole.digest, whole.history)
    assert whole.rounds.completed > 12


def test_workers_change_nothing():
    scenario = small(BUFFERED | {"privacy.unit": "client", "training.local_steps": 2, "training.rounds": 6})
    assert ddpsa_actors.run(scenario, workers=2).digest == ddpsa_actors.run(scenario).digest


def test_an_update_past_the_staleness_limit_is_dropped_and_so_is_the_slow_class():
    result = recorded(BUFFERED | {"federation.max_staleness": 1, "federation.max_participations": 20}).result
    assert max(max(each["staleness"]) for each in result.history) == 1
    assert "its update was too stale" in {why for each in result.history for why in each["left_out"].values()}
    devices = result.summary["devices"]
    assert devices["slow"]["included"] < devices["fast"]["included"] / 5


def test_a_client_that_crashes_is_replaced_after_the_deadline():
    keys = {"federation.clients": 6, "federation.buffer": 3, "federation.concurrency": 3}
    first = recorded(keys).outcomes[0].cohort
    outcome, record = (run := recorded(keys | {"faults": [crash(first[0], [1])]})).outcomes[0], run.result.history[0]
    assert (len(outcome.cohort), set(outcome.included)) == (4, set(outcome.cohort[1:]))
    assert record["left_out"] == {first[0]: "its update did not arrive in time"}
    assert record["virtual_seconds"] == pytest.approx(1.14)  # It first asks the servers.


def test_a_client_works_on_one_update_at_a_time():
    keys = BUFFERED | {"federation.deadline_ms": 400, "federation.max_participations": 20, "sharing.scheme": "none"}
    uploads = recorded(keys | {"network.jitter_ms": 0}).messages(PlainUpdate)
    times = [[each.arrives_at for each in uploads if each.sender == f"client-{number}"] for number in range(12)]
    gaps = sorted(min(np.diff(each), default=np.inf) for each in times)
    assert gaps[0] >= 75_000
    assert 600_000 <= gaps[6] < np.inf


def test_a_client_keeps_to_its_cap_even_if_its_uploads_are_lost():
    cut = {"kind": "partition", "actor": "client-0", "peers": ["server-0"]}
    keys = GAUSSIAN | {"federation.clients": 4, "federation.buffer": 2, "federation.max_participations": 4}
    run = recorded(keys | {"training.rounds": 8, "faults": [cut], "federation.deadline_ms": 70})
    assert Counter(client for client, _ in run.updates) == {f"client-{each}": 4 for each in range(4)}
    assert [each.sender for each in run.messages(Declines)] == ["client-0"]
    assert any("too few clients have a participation left" in each for each in run.result.warnings)


@pytest.mark.parametrize("noise", NOISES.values(), ids=list(NOISES))
def test_epsilon_is_that_of_the_cap_without_sampling(noise):
    keys = GAUSSIAN | noise | {"privacy.unit": "client"}
    scenario = small(keys | BUFFERED | {"federation.max_participations": 7})
    of_seven = ddpsa_actors.budget(small(keys | {"training.rounds": 7}))
    assert ddpsa_actors.run(scenario).privacy.epsilon == ddpsa_actors.budget(scenario).epsilon == of_seven.epsilon
    if not noise:
        assert set(ddpsa_actors.budget(scenario).observers.values()) == {of_seven.epsilon}


def test_correlated_noise_is_accounted_for_the_worst_rounds_and_weights():
    keys = GAUSSIAN | BUFFERED | NOISES["servers"] | BANDS | {"federation.clients": 40}
    claimed = ddpsa_actors.budget(small(keys | {"federation.max_participations": 2})).epsilon
    inverse = np.linalg.inv(np.tril(toeplitz(np.r_[1, -1 / 2, -1 / 8, -1 / 16, np.zeros(16)])))
    worst = max(
        np.linalg.norm(inverse[:, one] + weight * inverse[:, other])
        for one in range(20)
        for other in range(one)
        for weight in (1, 0.5, -1)
    )
    once = small(GAUSSIAN | {"training.rounds": 1, "privacy.noise_multiplier": 2.0 / worst})
    assert claimed == pytest.approx(ddpsa_actors.budget(once).epsilon, rel=1e-3)


@pytest.mark.parametrize("noise", [NO_NOISE, GAUSSIAN | NOISES["central"], GAUSSIAN | NOISES["servers"]])
def test_the_remainders_of_a_weighted_sum_show_nothing_of_its_one_stale_update(noise, monkeypatch):
    def evenness():
        late = {"kind": "delay", "actor": "client-2", "rounds": [1], "delay_ms": 90}
        keys = {"federation.buffer": 2, "federation.concurrency": 3, "training.rounds": 2, "faults": [late]}
        run = with_gradients(np.zeros((3, 4000)), [0, 1, 2], noise | keys)
        assert sorted(run.result.history[1]["staleness"]) == [0, 1]
        total = sum(each.message.payload for each in run.messages(ShareSum) if each.message.round == 2)
        return chisquare(np.bincount((total % 1024).astype(int) // 4, minlength=256)).pvalue

    assert evenness() > 1e-3
    monkeypatch.setattr("ddpsa_actors.federation.buffering._DITHER", 0)
    monkeypatch.setattr(
        BufferingServer,
        "_encoded_noise",
        lambda self, bounds: 1024 * self.setup.encoding.encode_sum(self.noise(bounds)),
    )
    assert evenness() < 1e-30


def test_the_servers_noise_has_its_full_size_beside_weights():
    keys = GAUSSIAN | NOISES["servers"] | {"federation.buffer": 2, "federation.concurrency": 3, "training.rounds": 1}
    run = with_gradients(np.zeros((3, 4000)), [0, 1, 2], keys)
    assert run.outcomes[0].total.std() == pytest.approx(2.0 * 3**0.5, rel=0.05)


def test_timing_does_not_depend_on_the_records():
    def timing(scale):
        gradients = scale * np.random.default_rng(0).normal(size=(24, 3))
        keys = BUFFERED | {"training.sample_rate": 0.5}
        keys.pop("federation.clients")
        run = with_gradients(gradients, np.arange(24) // 2, keys)
        return [(*each[:2], type(each.message), each.arrives_at, each.nbytes) for each in run.mail]

    assert timing(0) == timing(1e6)


@settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(buffered_federations().flatmap(lambda each: troubled(each, devices=True)))
def test_generated_faults_break_no_invariant(scenario):
    assert_invariants(scenario)


class SumsTwice(BufferingParameterServer):
    def close(self, client):
        if client not in self.terms or self.round > 1:
            super().close(client)


class KeepsShares(BufferingServer):
    def on_request(self, request):
        shares = self.shares
        super().on_request(request)
        self.shares = shares


class Overworks(Client):
    async def receive(self, sender, message):
        self._part.participations = 0
        await super().receive(sender, message)


class LosesCount(BufferingParameterServer):
    def choose(self, most):
        self.participations[:] = 0
        return super().choose(most)


class Unweighted(BufferingServer):
    def weighted_sum_of(self, weights):
        return super().weighted_sum_of(dict.fromkeys(weights, 1024))


@pytest.mark.parametrize(
    ("actors", "scheme", "invariant"),
    [
        (Cast(Client, KeepsShares, SumsTwice), "additive", "counted-once"),
        (Cast(parameter_server=SumsTwice), "none", "counted-once"),
        (Cast(Overworks, parameter_server=LosesCount), "additive", "within-limits"),
        (Cast(server=Unweighted), "additive", "exact-sum"),
    ],
)
def test_a_flawed_twin_is_caught(actors, scheme, invariant):
    keys = BUFFERED | SCHEMES[scheme] | {"training.rounds": 8, "federation.max_participations": 2}
    assert [each.invariant for each in check(small(keys), actors=actors, examples=20).violations] == [invariant]


def test_a_parameter_server_that_loses_count_cannot_raise_anyones_epsilon():
    keys = BUFFERED | {"training.rounds": 8, "federation.max_participations": 2}
    run = recorded(keys, actors=Cast(parameter_server=LosesCount))
    assert max(Counter(client for client, _ in run.updates).values()) == 2


@pytest.mark.parametrize("keys", pairs())
def test_the_probe_gives_the_synchronous_verdicts(keys):
    buffered, plain = (probe(small(GAUSSIAN | keys | each)).by_size for each in (BUFFERED, {}))
    assert [(each.learns, each.epsilon is None) for each in buffered] == [
        (each.learns, each.epsilon is None) for each in plain
    ]


def test_the_other_clients_of_a_buffer_expose_a_stale_update():
    run = recorded(BUFFERED | NO_NOISE)
    outcome = next(each for each in run.outcomes if any(term.staleness for term in each.terms.values()))
    stale = max(outcome.terms, key=lambda client: outcome.terms[client].staleness)
    others = [each for each in outcome.included if each != stale]
    found = probe(small(BUFFERED | NO_NOISE), [["parameter-server", *others], others, ["parameter-server"]]).coalitions
    for verdict in found[:2]:
        assert (verdict.learns, verdict.how, stale in verdict.exposed_clients) == ("updates", ["elimination"], True)
        assert verdict.largest_error < 1e-9
    assert found[2].learns == "aggregate"


@pytest.mark.parametrize("noise", NOISES.values(), ids=list(NOISES))
def test_the_audits_agree_with_the_claim_and_catch_too_little_noise(noise):
    keys = BUFFERED | GAUSSIAN | noise | {"federation.max_participations": 6, "privacy.noise_multiplier": 3.0}
    assert audit(small(keys), 500).worst_case.verdict == "consistent"
    assert not audit(small(keys), 200, whole_run=True).violated
    wide = small(keys | {"model.kind": "mlp", "model.hidden": [200]})
    assert not audit(wide, canaries=600).violated
    if noise == NOISES["servers"]:
        quiet = Cast(
            server=type("Quiet", (BufferingServer,), {"noise": lambda *both: BufferingServer.noise(*both) / 10})
        )
        assert audit(small(keys), 500, actors=quiet).violated
        assert audit(wide, canaries=600, actors=quiet).violated


def test_a_table_is_publishable_and_judged_in_all_its_sums():
    keys = {"privacy.noise": "servers", "federation.buffer": 2, "observe.invariants": True}
    result = ddpsa_actors.run(study(keys=keys, sites=4), out="run")
    assert (result.privacy.publishable, result.rounds.completed, result.test.auc > 0.7) == (True, 10, True)


def test_a_sweep_counts_no_open_invitation_in_the_share_that_was_left_out():
    (run,) = sweep(small(BUFFERED | {"federation.max_staleness": 2, "sweep": {"seed": [0]}}))["runs"]
    slow = run["devices"]["slow"]
    assert 0 < slow["left_out"] + slow["included"] < slow["invited"]
    assert 0 < run["metrics"]["left_out_of_slow"] == slow["left_out"] / (slow["left_out"] + slow["included"])


def test_the_report_shows_staleness_and_the_classes_in_the_model(ddpsa):
    ddpsa_actors.run(small(BUFFERED), out="run")
    assert ddpsa("report", "run").code == 0
    page = Path("run/report.html").read_text("utf-8")
    assert all(each in page for each in ("Staleness", "Part of the updates in the model", "first with a stale update"))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"sharing.scheme": "secagg"}, "fixed beforehand"),
        ({"privacy.noise": "distributed"}, "shrink its share"),
        ({"clipping.method": "private-quantile"}, "one bound"),
        ({"clipping.decay": 0.9}, "one bound"),
        ({"sharing.bits": 32}, "64 bits"),
        ({"sharing.digits": 4}, "at least 8"),
        ({"privacy.mechanism": "skellam"}, "fraction"),
        (BANDS, "whoever adds it"),
        ({"compression.method": "random-k", "compression.keep": 0.5}, "compressor"),
        ({"privacy.unit": "client", "training.algorithm": "scaffold"}, "algorithm"),
        ({"defences.verify_sums": True}, "one model"),
        ({"adversaries": [{"actors": ["client-0"], "does": "scale"}]}, "not built for buffered"),
        ({"federation.concurrency": 2}, "at least 3"),
        ({"federation.concurrency": 13}, "only 12 clients"),
        ({"federation.min_clients": 4}, "at most 3"),
        ({"federation.max_participations": 4}, "take 60 updates"),
        ({"federation.client_rate": 0.5}, "contradict"),
    ],
)
def test_other_pairs_are_refused_with_the_reason(keys, words):
    with pytest.raises(InputError, match=words):
        small(BUFFERED | GAUSSIAN | keys)


def test_keys_and_actors_of_the_other_schedule_are_refused():
    with pytest.raises(InputError, match=r"without federation\.buffer"):
        small({"federation.concurrency": 3})
    with pytest.raises(InputError, match=r"must derive from actors\.BufferingParameterServer"):
        recorded(BUFFERED, actors=Cast(parameter_server=type("Own", (ParameterServer,), {})))
    with pytest.raises(InputError, match=r"no federation\.buffer"):
        recorded(actors=Cast(server=Unweighted))


HUNDRED = {"federation.clients": 100, "federation.buffer": 5, "training.rounds": 20}


@pytest.mark.parametrize(
    "keys",
    [
        {"federation.deadline_ms": 50},
        {"network.latency_ms": 400},
        {"federation.concurrency": 50, "devices": [{"actors": ["server-0"], "uplink_mbps": 0.01}]},
        {"federation.max_staleness": 0},
        {"federation.max_staleness": 0, "federation.concurrency": 20},
    ],
)
def test_a_slow_network_or_a_low_staleness_limit_costs_no_round(keys):
    assert ddpsa_actors.run(small(HUNDRED | keys)).rounds.completed == 20


def test_an_outage_of_a_server_costs_its_own_rounds_and_one_invitation_for_each_place():
    history = ddpsa_actors.run(small(HUNDRED | {"faults": [crash("server-0", [3, 4])]})).history
    assert [each["round"] for each in history if each["reason"]] == [3, 4]
    assert "servers" in history[2]["reason"]
    assert sum(len(each["left_out"]) for each in history) <= 25


def test_running_out_of_participations_names_what_used_them_up():
    result = ddpsa_actors.run(small(HUNDRED | {"network.loss": 0.1, "federation.max_participations": 1}))
    assert any("did not arrive in time" in each for each in result.summary["warnings"])
