from collections import Counter
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
from broken_actors import NarrowMasks, ReleasesBelowTheMinimum, ReusesMasks
from support import SCHEMES, crash, small

import ddpsa_actors
from ddpsa_actors import InputError, RunError
from ddpsa_actors.actors import Cast, Server, messages
from ddpsa_actors.sharing.schemes import Additive, Shamir
from ddpsa_actors.threats import Adversary, Wiretap, probe

PS = "parameter-server"
CLIENTS = ["client-0", "client-1", "client-2"]
SERVERS = ["server-0", "server-1", "server-2"]
QUICK = {"probe.trials": 200}


def verdict(members, keys=None, **options):
    return probe(small(QUICK | (keys or {})), [members], **options).coalitions[0]


def test_coalitions_below_the_threshold_learn_no_update_and_those_at_it_learn_each():
    setups = [(m, m, scheme) for m in range(2, 6) for scheme in ("additive", "seeded")]
    setups += [(m, t, "shamir") for m in range(2, 6) for t in range(2, m + 1)]
    advantages = []
    for m, threshold, scheme in setups:
        sharing = {"scheme": scheme} | ({"threshold": threshold} if scheme == "shamir" else {})
        report = probe(small(QUICK | {"federation.servers": m, "sharing": sharing, "training.rounds": 2}))
        assert len(report.coalitions) == 2 * (2**m - 1)
        for each in report.coalitions:
            if len(set(each.members) - {PS}) >= threshold:
                assert (each.exposed_clients, each.updates_reconstructed, each.game.advantage) == (CLIENTS, 6, 1)
                assert each.largest_error <= 0.51e-10
            else:
                assert each.learns == ("aggregate" if PS in each.members else "nothing")
                assert (each.updates_reconstructed, each.flaws) == (0, [])
                advantages.append(each.game.advantage)
    # Hoeffding's bound for 200 trials, at 99% over the whole family.
    assert np.abs(advantages).max() < np.sqrt(2 * np.log(2 * len(advantages) / 0.01) / 200)


class TinyRing:
    modulus = 5

    def reduce(self, words):
        return words % np.uint64(5)

    def add(self, left, right):
        return self.reduce(left + right)

    def subtract(self, left, right):
        return self.reduce(left + np.uint64(5) - right)

    def scale(self, elements, factor):
        return self.reduce(elements * np.uint64(factor % 5))


@pytest.mark.parametrize(
    "scheme", [Additive(TinyRing(), 3, 3, 1), Shamir(TinyRing(), 4, 3, 1), Shamir(TinyRing(), 3, 2, 1)]
)
def test_on_a_tiny_ring_a_view_below_the_threshold_has_one_distribution(scheme):
    """Two clients, every input and every mask. With the PS, inputs of one sum must look alike."""
    masks = np.array(list(product(range(5), repeat=scheme.random_words)), np.uint64)
    shares = [
        np.array(scheme.split(np.full((len(masks), 1), secret, np.uint64), masks))[..., 0].T for secret in range(5)
    ]

    def distribution(servers, with_ps, first, second):
        return Counter(
            (*one[servers], *other[servers], *((one + other) % 5 if with_ps else ()))
            for one, other in product(shares[first], shares[second])
        )

    for size in range(1, scheme.threshold + 1):
        for servers in map(list, combinations(range(scheme.servers), size)):
            alone = [distribution(servers, False, *inputs) for inputs in product(range(5), repeat=2)]
            with_ps = [distribution(servers, True, first, (3 - first) % 5) for first in range(5)]
            for views in (alone, with_ps):
                assert all(view == views[0] for view in views) == (size < scheme.threshold)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_parameter_server_with_all_clients_but_one_finds_the_last(scheme):
    found = verdict([PS, "client-0", "client-1"], SCHEMES[scheme])
    assert (found.learns, found.exposed_clients, found.updates_reconstructed) == ("updates", ["client-2"], 3)
    assert found.how == (["received"] if scheme == "none" else ["elimination"])
    assert found.game is None


def test_a_dropout_can_leave_one_outsider_alone_in_a_sum():
    assert verdict([PS, "client-0"]).learns == "aggregate"
    found = verdict([PS, "client-0"], {"faults": [crash("client-2", [2], 1)]})
    assert (found.exposed_clients, found.updates_reconstructed, found.game.advantage) == (["client-1"], 1, 1)


def test_the_games_two_worlds_share_their_aggregate_under_dropouts():
    assert verdict([PS], {"faults": [crash("client-0", [1, 2, 3], 1)]}).game.interval[0] <= 0


def test_verdicts_come_from_the_messages_that_arrived():
    cut = {"kind": "partition", "actor": "client-1", "peers": ["server-0"]}
    assert verdict(SERVERS, {"faults": [cut]}).exposed_clients == ["client-0", "client-2"]
    assert verdict(SERVERS, {"faults": [{"kind": "crash", "actor": "server-0"}]}).learns == "nothing"
    # Two shares open a 2-of-3 sharing, although the round went on without their client.
    leaky = SCHEMES["shamir"] | {"faults": [crash("client-0", [1, 2, 3], 2), crash("server-2", [1, 2, 3])]}
    assert "client-0" in verdict(SERVERS[:2], leaky).exposed_clients
    assert verdict({"members": SERVERS, "from_round": 3}).updates_reconstructed == 3


def test_whoever_receives_the_models_learns_the_aggregate():
    assert verdict(["client-0"]).learns == "aggregate"
    assert verdict(CLIENTS[:2]).exposed_clients == ["client-2"]
    assert verdict(CLIENTS[:2], {"privacy.noise": "central"}).learns == "aggregate"
    assert verdict([PS], SCHEMES["none"]).exposed_clients == CLIENTS
    assert verdict([PS], SCHEMES["none"]).game.advantage == 1


@pytest.mark.parametrize(
    ("noise", "members", "epsilon"),
    [
        ("local", SERVERS, 3),
        ("distributed", [PS, "server-0", "client-0"], 3),
        ("distributed", [PS, "client-0", "client-1"], None),
        ("distributed", SERVERS, None),
        ("central", ["client-0", "server-0"], 3),
        ("central", [PS], None),
        ("central", SERVERS, None),
    ],
)
def test_the_epsilon_beside_a_verdict(noise, members, epsilon):
    assert verdict(members, {"privacy.noise": noise}).epsilon == epsilon


@pytest.mark.parametrize(
    ("client", "scheme", "flaw"),
    [
        (ReusesMasks, "additive", "reused masks"),
        (ReusesMasks, "seeded", "reused masks"),
        (ReusesMasks, "shamir", "reused masks"),
        (NarrowMasks, "additive", "narrow masks"),
        (NarrowMasks, "shamir", "narrow masks"),
    ],
)
def test_a_planted_flaw_is_exposed(client, scheme, flaw):
    found = verdict(["server-2"], SCHEMES[scheme] | {"privacy.noise": "distributed"}, actors=Cast(client=client))
    assert (found.learns, found.how, found.exposed_clients, found.epsilon) == ("updates", [flaw], CLIENTS, None)
    assert found.game.interval[0] > 0.8


def test_a_server_that_holds_only_masks_sees_a_flaw_and_gains_nothing():
    found = verdict(["server-0"], actors=Cast(client=NarrowMasks))
    assert (found.learns, found.flaws) == ("nothing", ["narrow masks"])


def test_watching_changes_nothing_and_a_view_holds_only_its_members_mail():
    wiretap, scenario = Wiretap(), small({"coalitions": [{"members": SERVERS}], "network.loss": 0.1})
    assert (
        ddpsa_actors.run(scenario, observers=[wiretap]).digest == ddpsa_actors.run(small({"network.loss": 0.1})).digest
    )
    view = wiretap.view(["server-1", "client-0"], from_round=2)
    assert {each.recipient for each in view.received} == {each.sender for each in view.sent} == set(view.members)
    assert {each.message.round for each in view.received + view.sent} == {2, 3}
    assert {client for client, _ in view.own_updates} == set(view.own_records) == {"client-0"}


class AddsItsShares(Adversary):
    def guess_updates(self, view):
        held = {}
        for client, _, share in view.messages(messages.Share):
            held.setdefault((client, share.round), []).append(share.payload)
        return {key: view.encoding.decode(view.scheme.add(shares)) for key, shares in held.items()}


def test_a_users_adversary_is_scored_against_the_truth():
    report = probe(small(QUICK | {"training.rounds": 20}), [SERVERS, SERVERS[1:]], adversary=AddsItsShares)
    everything, too_few = (each.adversary["updates"] for each in report.coalitions)
    assert (everything["guesses"], everything["exact"], everything["score"]) == (60, 60, pytest.approx(1))
    assert too_few["exact"] == 0
    assert abs(too_few["score"]) < 0.3


def test_a_faulty_adversary_gets_a_plain_error():
    class Confused(Adversary):
        def guess_updates(self, view):
            return {("client-0", 99): [0, 0, 0]}

    with pytest.raises(RunError, match=r"\('client-0', 99\) is no"):
        verdict([PS], adversary=Confused)
    with pytest.raises(InputError, match="no 'server-7'"):
        verdict(["server-7"])


def test_the_probe_command(ddpsa):
    many = ddpsa(
        "probe", "paper-adaptive", "--all", "--json", "--set=federation.servers=8", "--set=probe.trials=50"
    ).json
    assert [each["learns"] for each in many["coalitions"]] == ["nothing", "aggregate"] * 7 + ["updates"] * 2
    assert {each["epsilon"] for each in many["coalitions"]} == {None}
    Path("mine.py").write_text(f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\nfrom test_probe import *")
    arguments = ["probe", "threat-all-servers", "--set=probe.adversary=mine.py:AddsItsShares", "--out", "found"]
    assert "60 of 60 exact" in ddpsa(*arguments).out
    assert ddpsa(*arguments).code == 2
    assert ddpsa("probe", "threat-all-servers", "--set=network.loss=1").code == 1


@pytest.mark.parametrize("name", ["some-servers", "all-servers", "ps-with-servers", "ps-with-clients", "differencing"])
def test_the_bundled_probes_meet_their_expectations(name):
    report = probe(f"threat-{name}")
    assert report.scenario.expect
    assert report.summary["failures"] == []


def test_a_probe_of_rounds_that_say_nothing_does_not_pass_for_safety():
    assert "No round completed" in probe(small(QUICK | {"network.loss": 1})).summary["failures"][0]
    with pytest.raises(InputError, match="ends with round 1"):
        verdict({"members": SERVERS, "from_round": 3}, {"stopping.target": 1e9})


def test_no_epsilon_stands_beside_an_update_found_with_part_of_the_noise():
    class SumsAnySet(Server):
        def on_request(self, request):
            self.send(PS, messages.ShareSum(self.round, self.sum_of(set(request.clients))))

    keys = {"privacy.noise": "distributed", "faults": [crash("client-2", [2])]}
    found = verdict([PS, "client-0"], keys, actors=Cast(server=SumsAnySet, parameter_server=ReleasesBelowTheMinimum))
    assert (found.exposed_clients, found.epsilon) == (["client-1"], None)
