"""What each adversary does, and what the run, the ledger and the probe make of it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import GAUSSIAN, NO_NOISE, SCHEMES, UNPROTECTED, cheat, interrupt, recorded, small, with_gradients, write

import ddpsa_actors
from ddpsa_actors import InputError, budget, load_scenario
from ddpsa_actors.actors import Cast, ParameterServer, Server, messages
from ddpsa_actors.reports.text.run_rows import matrix_rows
from ddpsa_actors.scenario.catalog import bundled
from ddpsa_actors.studies import report, sweep
from ddpsa_actors.testing import check
from ddpsa_actors.threats import probe

PS = "parameter-server"
DISTRIBUTED = GAUSSIAN | {"privacy.noise": "distributed", "federation.clients": 4}
MLP = {"model.kind": "mlp", "model.hidden": [8], "probe.trials": 20}
SPLIT = cheat(PS, "split-models", target="client-2")


def test_scale_acts_in_its_rounds_and_moves_no_honest_bit():
    gradients = np.random.default_rng(0).normal(size=(6, 4))
    honest, run = (
        with_gradients(gradients, [0, 0, 1, 1, 2, 2], keys)
        for keys in ({}, cheat("client-1", "scale", factor=-3, rounds=[2]))
    )
    for key, update in honest.updates.items():
        if key == ("client-1", 2):
            np.testing.assert_allclose(run.updates[key].noisy, update.noise - 3 * update.exact)
        else:
            assert np.array_equal(run.updates[key].noisy, update.noisy)
    assert [each["cheated"] for each in run.result.history] == [[], [0], []]


@pytest.mark.parametrize("factor", [1e12, -1e100])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        UNPROTECTED,
        {"clipping.method": "median"},
        SCHEMES["none"],
        SCHEMES["shamir"],
        {"sharing.bits": 16},
        {"privacy.mechanism": "discrete-laplace", "privacy.unit": "client"},
        {"training.local_steps": 2},
    ],
)
def test_an_oversized_update_does_not_stop_the_simulation(keys, factor):
    result = ddpsa_actors.run(
        small(
            keys
            | {"training.optimizer": "sgd", "training.learning_rate": 0.5, "training.rounds": 5}
            | cheat("client-0", "scale", factor=factor)
        )
    )
    assert result.rounds.completed + result.rounds.aborted == 5
    assert result.adversaries[0]["rounds"] >= 1
    json.dumps(result.summary, allow_nan=False)


@pytest.mark.parametrize(
    "keys", [{}, {"privacy.unit": "client", "training.local_steps": 3, "training.sample_rate": 0.5}]
)
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_flipping_labels_is_training_on_flipped_labels(keys, task):
    generator, owners = np.random.default_rng(0), np.arange(30) // 10
    x, y = generator.normal(size=(30, 2)), np.arange(30) % 3 if task == "classification" else generator.normal(size=30)
    flipped = np.where(owners == 1, (y + 1) % 3 if task == "classification" else 2 * y[10:20].mean() - y, y)
    keys = keys | {"data.task": task, "data.split": [1, 0, 0], "data.partition": "column"}
    cheated, expected = (
        recorded(keys | cheat("client-1", "flip-labels"), data=(x, y, owners)),
        recorded(keys, data=(x, flipped, owners)),
    )
    np.testing.assert_allclose(cheated.outcomes[-1].total, expected.outcomes[-1].total, 1e-4, 1e-6)


def test_the_damage_and_a_backdoors_success_are_those_of_plain_predictions():
    x = np.random.default_rng(0).normal(size=(900, 5)).astype(np.float32)
    y = (x[:, 1] > 0).astype(int)
    keys = NO_NOISE | {
        "data.task": "classification",
        "data.split": [1, 0, 0],
        "training.rounds": 60,
        "training.learning_rate": 0.1,
        "clipping.norm": "l2",
    }
    data = {"data": (x[:600], y[:600]), "test_data": (x[600:], y[600:])}
    honest, result = (
        ddpsa_actors.run(small(keys | more), **data) for more in ({}, cheat("client-0", "backdoor", label=1, factor=3))
    )
    stamped = x[600:][y[600:] == 0]
    stamped[:, 0] = x[600:].max()
    (found,) = result.adversaries
    assert found["success_rate"] == pytest.approx(result.predict(stamped).mean())
    assert found["honest_success_rate"] == pytest.approx(honest.predict(stamped).mean())
    assert found["success_rate"] > found["honest_success_rate"] + 0.5
    assert result.summary["damage"]["accuracy"] == result.test.accuracy - honest.test.accuracy


def test_a_client_that_skips_its_noise_counts_as_colluding():
    honest, one = budget(small(DISTRIBUTED)), small(DISTRIBUTED | cheat("client-3", "skip-noise"))
    assert budget(one).epsilon == budget(one).observers["models"] == honest.epsilon > honest.observers["models"]
    two = budget(small(DISTRIBUTED | cheat(["client-2", "client-3"], "skip-noise")))
    assert (two.guaranteed, two.epsilon, two.curve, two.noise_multiplier) == (False, None, [], 2)
    found = probe(one, [[PS], [PS, "client-3"], [PS, "client-0"]]).coalitions
    assert [each.epsilon for each in found] == [honest.epsilon, honest.epsilon, None]
    run = with_gradients(
        np.zeros((4, 20_000)),
        range(4),
        GAUSSIAN | {"privacy.noise": "distributed"} | cheat("client-3", "skip-noise"),
        out="run",
    )
    assert run.outcomes[0].total.std() == pytest.approx(2, 0.03)
    ledger = Path("run/ledger.json").read_text()
    assert ledger.count("null") == 1
    assert "None holds for client-3" in " ".join(run.result.privacy.notes)


def test_an_opened_update_without_noise_has_no_epsilon():
    found = probe(small(cheat("client-1", "skip-noise")), [[PS], ["server-0", "server-1", "server-2"]]).coalitions
    assert [each.epsilon for each in found] == [3, None]


@pytest.mark.parametrize("mechanism", [GAUSSIAN, {"privacy.mechanism": "discrete-laplace"}])
def test_a_sum_pushed_to_the_rings_edge_does_not_show_its_sign_past_central_noise(mechanism):
    keys = mechanism | {"privacy.noise": "central", "training.rounds": 1} | cheat("server-0", "tamper", steps=2**63)
    (outcome,) = with_gradients(np.full((3, 2000), 1e-4), range(3), keys).outcomes
    assert (outcome.total < 0).all()
    assert (outcome.released < 0).mean() == pytest.approx(0.5, abs=0.05)


def test_central_noise_must_fit_the_ring_if_a_cheat_has_it_added_there():
    keys = {"privacy.noise": "central", "privacy.epsilon_per_round": 0.01, "sharing.digits": 17}
    with_gradients(np.eye(3), range(3), keys)
    with pytest.raises(InputError, match=r"Lower sharing\.digits"):
        with_gradients(np.eye(3), range(3), keys | cheat("client-1", "scale"))


def test_a_client_that_scales_past_the_rings_edge_still_adds_its_noise():
    keys = {"sharing.digits": 16, "training.rounds": 1} | cheat("client-0", "scale", factor=1e6)
    run = with_gradients(np.outer([1, 0, 0], np.full(500, 1)), range(3), keys)
    noise, ring = sum(update.noise for update in run.updates.values()), 2**64 / 1e16
    np.testing.assert_allclose(run.outcomes[0].total % ring, ring / 2 + noise, atol=1e-9)


@pytest.mark.parametrize("does", ["scale", "backdoor"])
def test_noise_that_a_huge_factor_could_swamp_is_not_counted(does):
    modest, huge, without = (
        budget(small(DISTRIBUTED | {"data.task": "classification"} | keys))
        for keys in (*(cheat("client-0", does, factor=each) for each in (100, 1e13)), cheat("client-0", "skip-noise"))
    )
    assert modest.epsilon == budget(small(DISTRIBUTED)).epsilon
    assert (huge.epsilon, huge.observers) == (without.epsilon, without.observers) != (modest.epsilon, modest.observers)


def test_far_from_zero_no_sum_is_rounded_before_its_noise():
    keys = {"privacy.noise": "central", "privacy.epsilon_per_round": 0.01, "sharing.digits": 1, "training.rounds": 1}
    keys |= cheat("server-0", "tamper", steps=2**62 + 512)
    one, moved = (with_gradients(size * np.eye(3, 500), range(3), keys).outcomes[0] for size in (0, 1))
    assert not np.array_equal(one.total, moved.total)  # Decoded, a change of ten steps has become 1,024.
    assert np.array_equal(one.released, moved.released)


def test_layered_factors_can_swamp_unshared_noise():
    keys, once = SCHEMES["none"] | {"privacy.noise": "central"}, cheat("client-0", "scale", factor=1e5)
    assert [budget(small(keys | {"adversaries": once["adversaries"] * times})).epsilon for times in (1, 3)] == [3, None]


def test_a_parameter_server_that_may_do_anything_is_not_held_to_cyclic_cohorts():
    keys = GAUSSIAN | {"federation": {"clients": 6, "clients_per_round": 2, "cohorts": "cyclic"}, "training.rounds": 6}
    keys |= {"privacy.noise": "servers", "privacy.bands": 3, "defences.same_model": True}
    everyone = budget(small(keys | {"federation": {"clients": 6}})).epsilon
    assert budget(small(keys | cheat(PS, "disrupt"))).epsilon == everyone > 2 * budget(small(keys)).epsilon


def test_a_probe_watches_an_oversized_update():
    found = probe(small(cheat("client-0", "scale", factor=1e15)), [["client-0"], [PS]]).coalitions
    assert [each.learns for each in found] == ["aggregate", "aggregate"]


def test_a_cheating_server_knows_the_cohort():
    honest, cheated = (budget("dp-fedavg", overrides=keys) for keys in ({}, cheat("server-0", "tamper")))
    assert (cheated.noise_multiplier, cheated.sampling_rate) == (honest.noise_multiplier, 1)
    assert cheated.epsilon > 3 * honest.epsilon
    assert budget("dp-fedavg", overrides=cheat("client-0", "scale")).epsilon == honest.epsilon


@pytest.mark.parametrize("model", [MLP, {}])
@pytest.mark.parametrize(
    "keys", [UNPROTECTED, {"clipping.method": "median"}, {}, DISTRIBUTED, GAUSSIAN | {"privacy.noise": "servers"}]
)
def test_split_models_expose_the_target_with_the_noise_that_is_left(model, keys):
    def verdict(more):
        return probe(small(model | keys | more), [[PS]]).coalitions[0]

    honest, found = verdict({}), verdict(SPLIT)
    assert (honest.learns, found.learns, found.exposed_clients, found.how) == (
        "aggregate",
        "updates",
        ["client-2"],
        ["split models"],
    )
    assert found.epsilon == honest.epsilon
    assert verdict(SPLIT | {"defences.same_model": True}).exposed_clients == []


@pytest.mark.parametrize("noise", ["local", "distributed", "servers"])
def test_small_bounds_for_the_others_take_their_noise_away(noise):
    keys = GAUSSIAN | {"privacy.noise": noise} | cheat(PS, "split-models", target="client-2", factor=0)
    run = recorded(keys)
    np.testing.assert_allclose(run.outcomes[0].total, run.updates["client-2", 1].noisy, atol=1e-7)
    (verdict,) = probe(small(keys), [[PS]]).coalitions
    assert run.result.privacy.guaranteed == (verdict.epsilon is not None) == (noise == "local")
    assert budget(small(keys | {"defences.same_model": True})).guaranteed


def test_attacks_run_on_what_was_isolated(fashion_mnist):
    report = probe("inversion-split-models", overrides={"data.path": fashion_mnist})
    assert (report.summary["failures"], report.coalitions[0].attacks["inversion"]["target"]) == ([], "client-2")
    defended = probe(
        "inversion-split-models",
        overrides={"data.path": fashion_mnist, "defences.same_model": True, "probe.target": "client-2"},
    )
    assert defended.coalitions[0].attacks["inversion"]["score"] < 0.3


class Zeroes(ParameterServer):
    by = 0

    def send(self, recipient, message):
        if isinstance(message, messages.GlobalModel) and recipient != "client-1":
            message = replace(message, weights=message.weights * self.by)
        super().send(recipient, message)


class Feints(Zeroes):
    """The true model comes first, and too late."""

    def send(self, recipient, message):
        if isinstance(message, messages.GlobalModel):
            ParameterServer.send(self, recipient, replace(message, due=-1))
        super().send(recipient, message)


class Nudges(Zeroes):
    by = 0.99


@pytest.mark.parametrize(("kind", "exposed"), [("Zeroes", ["client-1"]), ("Feints", ["client-1"]), ("Nudges", [])])
def test_verdicts_hold_for_a_users_own_class(kind, exposed):
    named = f"{__file__}:{kind}"
    for keys in (cheat(PS, named, from_round=2), {"actors.parameter_server": named}):
        assert probe(small(MLP | NO_NOISE | keys), [[PS]]).coalitions[0].exposed_clients == exposed
    (found,) = ddpsa_actors.run(small(MLP | NO_NOISE | cheat(PS, named, from_round=2))).adversaries
    assert (found["isolated"], found["isolated_rounds"]) == (exposed, [2, 3] if exposed else [])
    assert budget(small(DISTRIBUTED | cheat(PS, named))).epsilon is None


@pytest.mark.parametrize(("later", "warnings"), [({"rounds": [2]}, 1), ({"from_round": 2}, 1), ({"rounds": [3]}, 0)])
def test_two_classes_for_one_party_in_one_round_get_a_warning(later, warnings):
    write("mine.py", "from ddpsa_actors.actors import Server\nclass One(Server): pass\nclass Two(Server): pass\n")
    first = {"actors": ["server-0"], "does": "mine.py:One", "rounds": [1, 2]}
    result = ddpsa_actors.run(small({"adversaries": [first, {"actors": ["server-0"], "does": "mine.py:Two"} | later]}))
    assert sum("only the first plays it" in each for each in result.warnings) == warnings


def test_the_probe_says_when_shamir_leaves_room_for_two_sums():
    keys = SCHEMES["shamir"] | SPLIT | {"defences.same_model": True}
    flaws = [probe(small(keys | {"federation.servers": m}), [[PS]]).coalitions[0].flaws for m in (3, 4)]
    assert flaws == [[], ["room for two sums"]]


def test_a_class_beside_the_scenario_is_layered_remembered_and_found_after_a_move():
    write(
        "in/mine.py",
        "from ddpsa_actors.actors import Client\n"
        "class Lazy(Client):\n"
        "    remembers, uploads = (*Client.remembers, 'uploads'), 0\n"
        "    def upload(self, update):\n"
        "        self.uploads += 1\n"
        "        if self.uploads % 2: super().upload(update)\n",
    )
    table = '[[adversaries]]\nactors = ["client-0"]\n'
    write(
        "in/s.toml",
        f'extends = "paper-static"\n{table}does = "mine.py:Lazy"\nrounds = [1, 3, 4]\n{table}does = "scale"',
    )
    scenario = load_scenario("in/s.toml", {"training.rounds": 5})
    whole = ddpsa_actors.run(scenario)
    assert [len(each["included"]) for each in whole.history] == [3, 3, 2, 3, 3]
    interrupt(scenario, 2)
    Path("moved").mkdir()
    for name in ("in", "run"):
        Path(name).rename(f"moved/{name}")
    resumed = ddpsa_actors.resume("moved/run")
    assert (resumed.digest, resumed.adversaries) == (whole.digest, whole.adversaries)


@pytest.mark.long
def test_the_search_with_cheats_finds_an_actor_that_trusts_them(ddpsa):
    class Trusting(Server):
        def on_request(self, request):
            assert self.has_summed or set(request.clients) <= self.shares.keys()
            super().on_request(request)

    assert check(small(), actors=Cast(server=Trusting), examples=30).violations == []
    (violation,) = check(small(), actors=Cast(server=Trusting), cheats=True).violations
    assert violation.invariant == "no-actor-fails"
    assert ddpsa("check", "cheat-tamper-detected", "--cheats", "--examples=20").code == 0


@pytest.mark.parametrize("name", [name for name in bundled() if name.startswith("cheat-")])
@pytest.mark.long
def test_a_bundled_scenario_shows_what_it_says(name):
    assert ddpsa_actors.run(name).failures == []
    assert not load_scenario(name).coalitions or probe(name).summary["failures"] == []


def test_the_report_has_attack_by_defence():
    study = {"extends": "cheat-tamper", "expect": {}, "sweep": {"defences.verify_sums": [False, True]}}
    sweep(study, "out")
    page = report("out").read_text()
    assert all(
        text in page for text in ("Attack by defence", "never caught", "caught in round 25", "hides it from everyone")
    )


def test_attack_by_defence_covers_every_seed():
    backdoor = {"extends": "cheat-backdoor", "expect": {}, "training": {"rounds": 8}, "sweep": {"seed": [0, 1, 2]}}
    summary = sweep(backdoor)
    low, middle, high = sorted(run["adversaries"][0]["success_rate"] for run in summary["runs"])
    assert low < high
    assert (
        f"never caught; the trigger works on {middle:.0%} ({low:.0%} to {high:.0%})" in matrix_rows(summary, None)[0][2]
    )
    last = summary["runs"][-1]
    last["adversaries"][0]["caught_rounds"], last["rounds"]["aborted"], last["privacy"]["epsilon"] = [2, 5], 2, None
    outcome = matrix_rows(summary, None)[0][2]
    assert outcome.startswith("caught in 0 to 2 rounds")
    assert outcome.endswith("0 to 2 aborted; no epsilon holds")


def test_attack_by_defence_keeps_different_settings_apart():
    study = {"extends": "cheat-scale", "expect": {}, "training": {"rounds": 1}, "sharing": {"scheme": "none"}}
    study["privacy"] = {"noise": "central"}
    bounds = sweep(study | {"sweep": {"defences.max_norm": [1.0, 1e6]}})
    assert [row[:3] for row in matrix_rows(bounds, None)] == [
        ("scale", "max norm 1.0", "caught in round 1"),
        ("scale", "max norm 1000000.0", "never caught"),
    ]
    strengths = [[{"actors": ["client-3"], "does": "scale", "factor": factor}] for factor in (2.0, 30.0)]
    assert len(matrix_rows(sweep(study | {"sweep": {"adversaries": strengths}}), None)) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (cheat("client-9", "scale"), "there is no 'client-9'"),
        (cheat("server-0", "scale"), "played by a client"),
        (cheat("client-0", "scal"), "must be 'scale'"),
        (cheat("client-0", "flip-labels", factor=2), "factor has no effect"),
        (cheat("client-0", "scale", rounds=[1], from_round=2), "not both"),
        (cheat(PS, "split-models"), "needs a client as its target"),
        (cheat(PS, "split-sets", target="client-0"), "need Shamir"),
        (cheat("client-0", "backdoor"), "classification"),
        (cheat("client-0", "skip-noise") | {"privacy.noise": "central"}, "no noise for a client to skip"),
        (cheat("server-0", "tamper", position=3), "a sum has 3 values"),
        (cheat("server-0", f"{__file__}:Zeroes"), "not a subclass of Server"),
    ],
)
def test_an_adversary_that_means_nothing_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        ddpsa_actors.run(small(keys))
