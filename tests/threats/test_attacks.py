"""Each attack succeeds on an unprotected update, and falls to chance behind a defence."""

from pathlib import Path

import numpy as np
import pytest
from support import GAUSSIAN, UNPROTECTED, crash, small

from ddpsa_actors import InputError, load_scenario
from ddpsa_actors.threats import Adversary, probe

SERVERS = ["server-0", "server-1", "server-2"]
RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(600, 40)), RANDOM.integers(5, size=600)
WIDE = {"data.task": "classification", "model.kind": "mlp", "model.hidden": [64], "probe.trials": 20}


def attacked(attack, keys, coalitions=(SERVERS,), data=DATA):
    report = probe(small(WIDE | keys | {"probe.attacks": [attack]}), coalitions, data=data)
    return [each.attacks[attack] for each in report.coalitions]


@pytest.mark.parametrize("attack", ["membership", "attribute"])
def test_inference_works_on_opened_updates_only(attack):
    keys = {"federation.clients": 6, "data.split": [0.5, 0.5, 0]}
    opened, shared = attacked(attack, keys | UNPROTECTED, [SERVERS, SERVERS[1:]])
    (noised,) = attacked(attack, keys | GAUSSIAN | {"privacy.noise_multiplier": 50.0})
    assert opened["score"] > max(0.65, shared["score"], noised["score"])
    assert all(abs(each["chance"] - 0.5) < 0.15 for each in (opened, shared, noised))
    assert all(abs(each["score"] - 0.5) < 0.2 for each in (shared, noised))
    if attack == "membership":
        assert opened["tpr_at_low_fpr"] > 0.15 > shared["tpr_at_low_fpr"]
        assert np.trapezoid(*np.array(opened["roc"]).T[::-1]) == pytest.approx(opened["score"], abs=0.01)


def test_a_category_column_is_inferred_as_a_whole():
    rows = [f"{RANDOM.normal():.3f},{RANDOM.choice(['a', 'b', 'c'])},{RANDOM.choice(['x', 'y'])}\n" for _ in range(60)]
    Path("t.csv").write_text("age,ward,outcome\n" + "".join(rows))
    keys = {"data.source": "csv", "data.path": "t.csv", "data.target": "outcome", "federation.clients": 36}
    (found,) = attacked("attribute", keys | UNPROTECTED | {"probe.attribute": "ward"}, data=None)
    assert (found["attribute"], found["score"]) == ("ward", 1)
    with pytest.raises(InputError, match="Did you mean 'ward'"):
        attacked("attribute", keys | {"probe.attribute": "wards"}, data=None)


def test_isolation_needs_changing_participants_and_fails_under_noise():
    def isolation(keys):
        return attacked("isolation", keys | {"training.learning_rate": 1e-6}, [["parameter-server"]])[0]

    dropout = {"faults": [crash("client-0", [2])]}
    assert not isolation(UNPROTECTED)["isolated"]
    assert isolation(UNPROTECTED | dropout)["score"] > 0.99
    assert "no single round exposes it" in isolation(UNPROTECTED | dropout)["detail"]
    assert (abs(isolation(dropout)["score"]) < 0.1, isolation(dropout)["isolated"]) == (True, False)


def test_three_noisy_weights_are_isolated_no_more_often_than_luck_allows():
    keys = {"faults": [crash("client-0", [2])], "privacy.epsilon_per_round": 1e-3, "probe.attacks": ["isolation"]}
    found = [
        probe(small(keys | {"seed": seed, "probe.trials": 20}), [["parameter-server"]])
        .coalitions[0]
        .attacks["isolation"]
        for seed in range(40)
    ]
    assert sum(each["isolated"] for each in found) <= 2
    assert np.std([each["score"] for each in found]) == pytest.approx(found[0]["chance_spread"], rel=0.25)


def test_closed_form_inversion_recovers_a_record_exactly():
    keys = UNPROTECTED | {"federation.clients": 360, "training.rounds": 1, "probe.attacks": ["inversion"]}
    report = probe(small(WIDE | keys), [SERVERS], data=DATA)
    assert report.coalitions[0].attacks["inversion"]["method"] == "closed form"
    np.testing.assert_allclose(report.recovered[0].guesses, report.recovered[0].originals, atol=1e-4)


def test_a_users_record_guesses_are_scored():
    class Cheat(Adversary):
        def guess_records(self, view):
            return {"client-0": view.own_records["client-0"].x, "client-1": DATA[0], "client-2": np.ones(40)}

    scores = probe(small(WIDE), [["client-0"]], adversary=Cheat, data=DATA).coalitions[0].adversary["records"]
    assert list(scores) == ["client-1", "client-2"]
    assert (scores["client-1"]["score"], scores["client-1"]["chance"]) == (pytest.approx(1), pytest.approx(1))
    assert abs(scores["client-2"]["score"]) < 0.1


@pytest.mark.parametrize("defence", ["unprotected", "clipped", "noised", "shared", "noised-shared"])
@pytest.mark.long
def test_the_bundled_inversions_meet_their_expectations(ddpsa, fashion_mnist, defence):
    finished = ddpsa("probe", f"inversion-{defence}", f"--set=data.path={fashion_mnist}", "--out", "found", "--json")
    assert finished.code == 0
    assert Path("found/recovered.png").read_bytes().startswith(b"\x89PNG")
    if defence == "shared":
        too_few = finished.json["coalitions"][0]["attacks"]["inversion"]
        assert abs(too_few["score"] - too_few["chance"]) < 3 * too_few["chance_spread"]


def test_gradient_matching_recovers_an_image_through_a_cnn(fashion_mnist):
    scenario = load_scenario("inversion-unprotected", {"data.path": fashion_mnist, "model.kind": "cnn"})
    found = probe(scenario).coalitions[0].attacks["inversion"]
    assert found["method"] == "gradient matching"
    assert found["score"] > 0.8


def test_an_attack_takes_the_best_that_the_view_has():
    keys = UNPROTECTED | {"federation.clients": 360, "training.rounds": 2}
    assert attacked("inversion", keys | {"faults": [crash("client-0", [1], 1)]})[0]["score"] > 0.999
    (sampled,) = attacked("inversion", keys | {"federation.clients_per_round": 2})
    assert (sampled["has_evidence"], sampled["score"]) == (True, pytest.approx(1))


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
@pytest.mark.long
def test_the_stated_spread_of_luck_is_the_real_one(partition):
    keys = {
        "data.partition": partition,
        "training.rounds": 5,
        "probe": {"trials": 20, "attacks": ["membership", "attribute", "inversion"]},
    }
    runs = [
        probe(load_scenario("sound-adaptive", keys | {"seed": seed}), [SERVERS[:2]]).coalitions[0].attacks
        for seed in range(30)
    ]
    for attack in runs[0]:
        real, stated = (
            np.sqrt(np.mean(np.square(each)))
            for each in zip(
                *((run[attack]["score"] - run[attack]["chance"], run[attack]["chance_spread"]) for run in runs),
                strict=True,
            )
        )
        assert 0.65 < real / stated < 1.4, attack
