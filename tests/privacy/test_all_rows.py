"""Under privacy.covers = "all-rows", one row more moves no other, and decides nothing except through noise."""

import json
import math
import tomllib
from collections import Counter
from itertools import pairwise
from pathlib import Path

import dp_accounting
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SMALL, STUDY, cheat, patients, study, tree, write
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, load_scenario
from ddpsa_actors.learning.data import repeats
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.survey.questions import EvenBins, Moments, bound_of
from ddpsa_actors.learning.survey.survey import Noise, Opened, Survey
from ddpsa_actors.simulation.assembly.data import split_for
from ddpsa_actors.simulation.assembly.statistics import rows_of, variables_of
from ddpsa_actors.studies import sweep

FRAME = {"data.source": "dataframe", "data.path": None, "data.partition": "iid"}
ARRAYS = SMALL | {"seed": None, "data": {}}


def arrays(rows=200):
    x = np.random.default_rng(0).normal(size=(rows, 2))
    return x, x.sum(axis=1)


def test_the_default_follows_whose_data_it_is_and_whether_there_is_a_seed():
    def defaults(source, keys=None, **given):
        found = ddpsa_actors.budget(source, overrides=keys, **given)
        return found.covers, found.randomness

    table, unseeded = study(), {key: value for key, value in ARRAYS.items() if key != "seed"}
    np.savez("own.npz", x=arrays()[0], y=arrays()[1])
    npz = load_scenario(unseeded, {"data.source": "npz", "data.path": "own.npz"})
    assert defaults("dp-sgd") == defaults("breast-cancer") == ("training-rows", "seeded")
    assert defaults("breast-cancer", {"privacy.randomness": "secret"}) == ("training-rows", "secret")
    assert defaults(table, seed=0) == defaults(table, FRAME, data=patients(), seed=0) == ("all-rows", "seeded")
    assert defaults(npz, seed=0) == defaults("dp-sgd", data=arrays(), seed=0) == ("training-rows", "seeded")
    assert (
        defaults(table) == defaults(npz) == defaults(load_scenario("dp-sgd"), data=arrays()) == ("all-rows", "secret")
    )
    assert defaults(npz, {"privacy.randomness": "secret"}, seed=0) == ("all-rows", "secret")
    assert (
        defaults("breast-cancer", {"data.path": "sites/0.csv", "data.target": "outcome", "data.missing": "fill"})[0]
        == "all-rows"
    )
    assert defaults(table, {"privacy.covers": "training-rows"}) == ("training-rows", "secret")
    assert tomllib.loads(table.to_toml())["privacy"].items() >= {("covers", "all-rows"), ("randomness", "secret")}
    with pytest.raises(InputError, match="statistics_share"):
        load_scenario("dp-sgd", {"privacy.statistics_share": 0.3})


# One row more


@st.composite
def neighbours(draw):
    generator, rows = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from([120, 400]))
    table = pd.DataFrame(
        {
            "size": generator.normal(draw(st.sampled_from([0, 2000])), 1, rows).round(draw(st.sampled_from([0, 12]))),
            "flag": np.where(generator.random(rows) < 0.1, np.nan, generator.integers(2, size=rows)),
            "ward": generator.choice(["a", "b", None], rows),
            "site": generator.choice(["east", "west", "north"], rows),
            "outcome": generator.integers(2, size=rows),
        }
    )
    further = table.iloc[[draw(st.integers(0, rows - 1))]].copy()
    for column, values in {
        "size": [1e300, -1e-300, np.nan, 0.0],
        "flag": [np.nan, 7.0],
        "ward": ["new", "A1", None],
    }.items():
        if draw(st.booleans()):
            further[column] = draw(st.sampled_from(values))
    if draw(st.booleans()):  # It differs from a row only in bits that the hash does not read.
        further["size"] *= 1 + 1e-12
    place = draw(st.integers(0, rows))
    return table, pd.concat([table[:place], further, table[place:]], ignore_index=True)


def sides_of(split):
    """Each row's content, with its side and its client."""
    test_clients = np.zeros(len(split.test.rows)) if split.test_clients is None else split.test_clients
    parts = {
        "train": (split.train, np.repeat(np.arange(len(split.sizes)), split.sizes)),
        "validation": (split.validation.rows, np.zeros(len(split.validation.rows))),
        "test": (split.test.rows, test_clients),
    }
    x, y = split.source.x, split.source.y
    return Counter(
        (side, client, x[row].tobytes(), y[row])
        for side, pair in parts.items()
        for row, client in zip(*pair, strict=True)
    )


def split_of(table, keys):
    scenario = load_scenario(STUDY, FRAME | keys)
    return scenario, split_for(scenario, Supplied(data=table))


@settings(max_examples=150)
@given(
    neighbours(),
    st.sampled_from([{}, {"data.partition": "dirichlet"}, {"data.partition": "column", "data.client_column": "site"}]),
    st.sampled_from(
        [{}, {"data.task": "regression"}, {"data.bounds": {"flag": [0, 1]}, "data.categories": {"ward": ["a", "b"]}}]
    ),
)
def test_an_awkward_row_moves_no_other_row_and_no_sum_past_its_bound(tables, partition, keys):
    (scenario, small), (_, large) = (split_of(each, partition | keys) for each in tables)
    assert (small.source.columns, small.source.classes) == (large.source.columns, large.source.classes)
    assert (sides_of(large) - sides_of(small)).total() == 1
    assert not sides_of(small) - sides_of(large)

    survey, rows = Survey(variables_of(scenario, small.source), 3), [rows_of(scenario, each) for each in (small, large)]
    for number in range(3):
        questions = survey.questions(is_last=number == 2)
        before, after = (each.totals(questions, [0, 1, 2]) for each in rows)
        for order in (1, 2):
            assert np.linalg.norm((after - before).ravel(), order) <= bound_of(questions, order) + 1e-9
        assert (after - before)[:, 0].sum() == len(large.train) - len(small.train)
        survey.sums.append(Opened(questions, before.sum(axis=0), Noise(1.0), frozenset("a")))


def test_the_control_moves_other_rows():
    table, keys = patients(400), {"privacy.covers": "training-rows"}
    (_, small), (_, large) = split_of(table[1:], keys), split_of(table, keys)
    assert (sides_of(small) - sides_of(large)).total() > 15


def test_rows_that_only_share_a_hash_keep_their_sides(monkeypatch):
    monkeypatch.setattr(repeats, "row_hashes", lambda tables: np.zeros(len(tables[0]), np.uint64))
    table, keys = pd.concat([patients(40)] * 5), {"data.split": [0.9, 0.05, 0.05]}
    (_, small), (_, large) = split_of(table[1:], keys), split_of(table, keys)
    assert not sides_of(small) - sides_of(large)


def test_equal_rows_are_split_in_the_shares_and_in_any_order_alike():
    table = pd.concat([patients(50)] * 100)
    (_, one), (_, other) = split_of(table, {}), split_of(table.sample(frac=1, random_state=0), {})
    assert sides_of(one) == sides_of(other)
    assert np.array([len(one.train), len(one.test.rows), *one.sizes]) / 5000 == pytest.approx(
        [0.6, *[0.2] * 4], abs=0.02
    )


def test_a_whole_client_moves_no_sum_past_its_bound():
    table = patients(600).assign(site=np.arange(600) % 3)
    scenario, split = split_of(
        table, {"privacy.unit": "client", "data.partition": "column", "data.client_column": "site"}
    )
    questions = (
        Moments(0, 100),
        EvenBins(0, 1e4, 8),
        *Survey(variables_of(scenario, split.source), 3).questions(False)[2:],
    )
    totals = rows_of(scenario, split).totals(questions, [2, 0])
    for order in (1, 2):
        assert (np.linalg.norm(totals, order, axis=1) <= bound_of(questions, order)).all()
    ages = split.source.x[split.train[: split.sizes[0]], 0]
    assert totals[1, :2] == pytest.approx([1, np.mean(ages.clip(0, 100) / 50 - 1)])


def test_a_validation_row_steers_nothing():
    patients(100, seed=1).to_csv("valid.csv", index=False)
    scenario = study(keys={"seed": 0, "data.validation_path": "valid.csv"})
    before = ddpsa_actors.run(scenario, out="before")
    write("valid.csv", Path("valid.csv").read_text() + "1e12,,Oak,ill\n")
    assert ddpsa_actors.run(scenario, out="after").digest == before.digest
    assert tree("before")["data.json"] == tree("after")["data.json"]


def test_names_and_notes_are_in_no_file_and_a_rare_category_keeps_the_shape():
    table = patients(600).assign(name=[f"Person{n // 2}" for n in range(600)], note=["Secret"] + [""] * 599)
    with pytest.raises(InputError, match=r"'note' holds text rests on 1 row.*data\.ignore, or in data\.categories"):
        ddpsa_actors.run(study(table))
    keys = {"data.categories": ["note"], "data.split": [1, 0, 0]}
    ddpsa_actors.run(study(table, keys), out="run")
    assert [
        name
        for name, content in tree("run").items()
        if any(each in content for each in (b"Person", b"Secret", b"Amber"))
    ] == []
    rare = pd.concat([patients(), patients(1).assign(ward="Oak")])
    assert {ddpsa_actors.run(study(each), seed=0).model.in_features for each in (patients(), rare)} == {8}


@pytest.mark.parametrize(
    ("keys", "classes"),
    [({"data.labels": ["well", "ill", "odd"]}, ["well", "ill", "odd"]), ({"data.positive": "ill"}, ["well", "ill"])],
)
def test_a_rare_label_is_refused_until_the_labels_are_declared_or_merged(keys, classes):
    rare = pd.concat([patients(300), patients(1).assign(outcome="odd")])
    with pytest.raises(InputError, match=r"'odd' rests on 1 row.*data\.labels.*data\.positive"):
        ddpsa_actors.run(study(rare))
    assert [split_of(each, keys)[1].source.classes for each in (rare, rare[:-1])] == [classes] * 2


def test_any_two_accepted_neighbours_have_the_same_classes():
    def classes(counts, keys):
        table = pd.DataFrame({"x": 1.0, "outcome": np.repeat(["ill", "well", "odd"], counts)})
        try:
            return tuple(split_of(table, keys)[1].source.classes)
        except InputError:
            return None

    for keys, paths in (({}, 1), ({"data.positive": "ill"}, 2)):
        for path in ([(30, 30, n) for n in range(14)], [(30, n, 2) for n in range(1, 14)])[:paths]:
            found = [classes(each, keys) for each in path]
            assert all(None in pair or pair[0] == pair[1] for pair in pairwise(found))
            assert len(set(found)) == 3


def test_the_highest_class_index_needs_ten_rows_unless_the_model_has_its_own_outputs():
    x, y = arrays(90)[0], np.append(np.arange(89) % 3, 7)
    keys = {"overrides": {"data.task": "classification"}, "data": (x.astype(np.float32), y)}
    with pytest.raises(InputError, match="The number of classes rests on 1 row"):
        ddpsa_actors.run("dp-sgd", **keys)
    ddpsa_actors.run("dp-sgd", model=nn.Linear(2, 8), out="run", **keys)
    assert json.loads(Path("run/release/features.json").read_text())["classes"] == []


def test_under_client_level_privacy_a_label_needs_two_sites():
    table = patients(300).assign(site=np.arange(300) % 3)
    table.loc[(table.site == 0) & (table.age > 60), "outcome"] = "odd"
    keys = {"data.partition": "column", "data.client_column": "site"}
    assert len(split_of(table, keys)[1].source.classes) == 3
    with pytest.raises(InputError, match="'odd' rests on the rows of one site"):
        split_of(table, keys | {"privacy.unit": "client"})


@pytest.mark.parametrize(
    "keys", [{}, {"training.local_steps": 2}, {"devices": [{"share": 1.0, "ms_per_record": 24.5}]}]
)
def test_the_size_of_the_models_noise_does_not_show_the_count(keys):
    def weights(rows, covers):
        settings = {"data.split": [1, 0, 0], "federation.clients": 1, "privacy.covers": covers} | keys
        settings |= {
            "training.rounds": 1,
            "training.optimizer": "sgd",
            "training.learning_rate": 1.0,
            "model.kind": "mlp",
        }
        settings |= {"privacy.epsilon_per_round": 1e-4, "clipping.bound": 1e-6}
        result = ddpsa_actors.run(SMALL | {"data": {}}, data=arrays(rows), overrides=settings)
        return torch.cat([each.flatten() for each in result.model.parameters()]).detach().double(), result.rounds

    def apart(covers):
        (one, rounds), (other, other_rounds) = weights(39, covers), weights(40, covers)
        return float((one - other).std()) + (rounds != other_rounds)

    assert apart("all-rows") < 0.01 * apart("training-rows")


# The budget


@pytest.mark.parametrize("share", [0.2, 0.5])
def test_the_noise_that_is_added_composes_to_epsilon_total_by_dp_accounting(share):
    result = ddpsa_actors.run(study(keys={"training.sample_rate": 0.25, "privacy.statistics_share": share}))
    privacy, in_sum = result.privacy, math.sqrt(5 * 3 / 2)  # The count and four variables; three shares of two.
    phases = {
        name: [each for each in result.summary["sums"] if each["phase"] == name]
        for name in ("statistics", "evaluation")
    }
    training, held_out = dp_accounting.pld.PLDAccountant(), dp_accounting.pld.PLDAccountant()
    training.compose(
        dp_accounting.PoissonSampledDpEvent(0.25, dp_accounting.GaussianDpEvent(privacy.noise_multiplier)), 10
    )
    for each in phases["statistics"]:
        training.compose(dp_accounting.GaussianDpEvent(each["noise"] / in_sum))
    for each in phases["evaluation"]:
        held_out.compose(dp_accounting.GaussianDpEvent(each["noise"] / math.sqrt(2 * 3 / 2)))
    assert 1.99 < training.get_epsilon(1e-5) <= privacy.epsilon + 1e-3 <= 2.001
    assert 1.99 < held_out.get_epsilon(1e-5) <= privacy.epsilon + 1e-3
    assert privacy.spent == pytest.approx({"statistics": share, "training": 1 - share})
    assert (privacy.publishable, privacy.not_publishable, privacy.unprotected_records) == (True, [], 0)


@pytest.mark.parametrize(
    "keys",
    [
        {"privacy.mechanism": "laplace", "privacy.delta": 0},
        {"privacy.mechanism": "discrete-laplace", "privacy.delta": 0, "privacy.noise": "central"},
        {"privacy.mechanism": "skellam", "sharing.bits": 16},
        {"privacy.noise": "servers", "privacy.bands": 4},
        {"privacy.noise": "local", "training.local_steps": 2, "sharing.scheme": "none"},
        {"sharing.scheme": "secagg", "sharing.threshold": 2},
        {"sharing.scheme": "shamir", "sharing.threshold": 2, "defences.verify_sums": True},
        {"sharing.scheme": "seeded", "defences.max_norm": 1000.0},
        {"clipping.method": "private-quantile", "compression.method": "random-k", "compression.keep": 0.5},
        {"network.bandwidth_mbps": 0.05},
    ],
    ids=str,
)
def test_every_mode_finds_the_scale_within_the_budget_and_under_the_invariants(keys):
    scenario = study(patients(20_000), keys | {"observe.invariants": True, "training.rounds": 2})
    result = ddpsa_actors.run(scenario, out="run")
    assert 1.95 < result.privacy.epsilon <= ddpsa_actors.budget(scenario).epsilon <= 2
    scaling = json.loads(Path("run/release/features.json").read_text())["scaling"]
    assert (scaling["centre"][0], scaling["spread"][0]) == pytest.approx((60, 12), abs=4)
    assert [each["status"] for each in result.summary["sums"]] == ["completed"] * 6


def test_a_pure_epsilon_is_the_plain_sum_and_a_count_alone_takes_a_tenth_of_the_share():
    privacy = ddpsa_actors.run(SMALL | {"data": {}}, data=arrays(), overrides={"privacy.randomness": "secret"}).privacy
    assert privacy.spent == pytest.approx({"statistics": 0.02, "training": 0.98})
    assert (privacy.epsilon, privacy.delta) == (pytest.approx(3 / 0.98), 0)


def test_a_client_pays_for_its_test_rows_too():
    keys = {
        "privacy.unit": "client",
        "data.partition": "column",
        "data.client_column": "site",
        "privacy.noise": "central",
    }
    result = ddpsa_actors.run(study(patients(3000).assign(site=np.arange(3000) % 300), keys | {"training.rounds": 2}))
    assert result.privacy.spent == pytest.approx({"statistics": 0.1, "evaluation": 0.1, "training": 0.8})
    multipliers = [each["noise"] / math.sqrt(5 if each["round"] < 0 else 2) for each in result.summary["sums"]]
    together = sum(each**-2 for each in [*multipliers, *[result.privacy.noise_multiplier] * 2]) ** -0.5
    assert dp_accounting.get_epsilon_gaussian(together, 1e-5) == pytest.approx(result.privacy.epsilon, rel=1e-3)
    assert 1.99 < result.privacy.epsilon <= 2


@pytest.mark.parametrize(
    "keys",
    [{"privacy.mechanism": "none"}, {"clipping.method": "median", "privacy.noise": "local", "privacy.nominal": True}],
)
def test_a_run_that_claims_no_epsilon_takes_the_same_statistics_without_noise(keys):
    scenario = study(keys=keys)
    result, split = ddpsa_actors.run(scenario, out="run"), split_for(scenario)
    ages, scaling = split.source.x[split.train, 0], json.loads(Path("run/data.json").read_text())["scaling"]
    assert (scaling["centre"][0], scaling["spread"][0]) == pytest.approx((ages.mean(), ages.std()), rel=1e-5)
    assert [each["noise"] for each in result.summary["sums"]] == [0] * 3


def test_a_sum_that_aborts_is_charged_and_asked_again_out_of_trainings_budget():
    results = [ddpsa_actors.run(study(keys={"network.loss": 0.03}), seed=seed) for seed in range(6)]
    troubled = max(results, key=lambda each: len(each.summary["sums"]))
    statuses = Counter(each["status"] for each in troubled.summary["sums"])
    assert statuses["completed"] == 3 < statuses.total()
    assert troubled.privacy.spent["statistics"] == pytest.approx(0.2 / 3 * statuses.total())
    assert troubled.privacy.noise_multiplier > 1.04 * ddpsa_actors.budget(study()).noise_multiplier
    assert any("aborted, and were charged" in each for each in troubled.warnings)
    assert all(each.privacy.epsilon <= 2 for each in results)


def test_statistics_that_never_complete_are_a_failure_and_leave_no_release():
    result = ddpsa_actors.run(study(keys={"faults": [{"kind": "crash", "actor": "server-0"}]}), out="run")
    assert result.failures[0].startswith("No sum of the statistics completed. The last was aborted because")
    assert (result.privacy.publishable, Path("run/release").exists()) == (False, False)
    assert result.privacy.epsilon <= 2


def test_a_table_that_is_too_small_is_told_before_training_and_bounds_are_the_remedy(caplog):
    class NoTraining(ddpsa_actors.Observer):
        def started(self, simulation):
            raise KeyboardInterrupt

    def told(warnings):
        return [each for each in warnings if "too small" in each and "data.bounds" in each]

    table, keys = patients(60).drop(columns="ward"), {"privacy.epsilon_total": 0.5}
    with pytest.raises(KeyboardInterrupt):
        ddpsa_actors.run(study(table, keys), observers=[NoTraining()])
    assert told(caplog.messages)
    assert told(ddpsa_actors.budget(study(table, keys)).warnings)
    bounded = study(table, keys | {"data.bounds": {"age": [20, 100], "cost": [0, 10_000]}})
    assert not told(ddpsa_actors.run(bounded).warnings + ddpsa_actors.run(study()).warnings)


# What may be published


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"seed": 0}, "privacy.randomness"),
        ({"privacy.covers": "training-rows"}, "privacy.covers"),
        ({"privacy.mechanism": "none"}, "privacy.mechanism"),
        (cheat("client-0", "scale"), "adversaries"),
        ({"stopping.patience": 2}, "stopping.patience"),
        ({"clipping.method": "median", "privacy.noise": "local", "privacy.nominal": True}, "clipping.method"),
    ],
)
def test_a_run_that_is_not_publishable_says_why_and_writes_no_release(keys, reason):
    scenario = study(patients(300), keys)
    for privacy in (ddpsa_actors.run(scenario, out="run").privacy, ddpsa_actors.budget(scenario)):
        assert not privacy.publishable
        assert [reason in each for each in privacy.not_publishable] == [True]
    assert not Path("run/release").exists()


def test_a_sweeps_runs_are_publishable_unless_it_chooses_among_them():
    study(patients(300))
    grid = {"training.learning_rate": [0.1, 0.2]}
    assert all(run["privacy"]["publishable"] for run in sweep(STUDY | {"sweep": grid}, "all")["runs"])
    assert len(list(Path("all").glob("runs/*/release/card.html"))) == 2
    chosen = sweep(STUDY | {"sweep": grid | {"choose": ["training.learning_rate"]}}, "best")
    assert all("sweep.choose" in run["privacy"]["not_publishable"][0] for run in chosen["runs"])
    assert not ddpsa_actors.resume("best/runs/0001").privacy.publishable
    assert not list(Path("best").rglob("release"))
    (tuned,) = (each["epsilon_with_tuning"] for each in chosen["groups"] if each["best"])
    assert tuned == pytest.approx(
        dp_accounting.get_epsilon_gaussian(dp_accounting.get_sigma_gaussian(2, 1e-5) / 2**0.5, 1e-5), rel=0.01
    )


def test_a_users_model_has_one_input_for_each_category_and_is_publishable_once_they_are_declared():
    (reason,) = ddpsa_actors.run(study(), model=nn.Linear(8, 2)).privacy.not_publishable
    assert "'ward'" in reason
    assert "data.categories" in reason
    declared = study(keys={"data.categories": {"Ward": ["Cedar", "Oak", "Amber"]}})
    result = ddpsa_actors.run(declared, model=nn.Linear(8, 2), out="run")
    assert result.privacy.publishable
    assert json.loads(Path("run/release/features.json").read_text())["features"][4:7] == [
        "ward=Cedar",
        "ward=Oak",
        "ward=Amber",
    ]
    assert any("has no category 'Birch'" in each for each in result.warnings)


@pytest.mark.parametrize("shape", [(5,), (2, 12, 12), (3, 4)])
def test_arrays_are_scaled_by_column_by_channel_or_as_a_whole(shape):
    x = np.random.default_rng(0).normal(size=(6000, *shape)).astype(np.float32) * 20 + 300
    x[:, 0] *= 10 if len(shape) != 2 else 1
    keys = {"data.scale": "standard", "training.rounds": 1, "privacy.epsilon_total": 5}
    ddpsa_actors.run("dp-sgd", data=(x, np.zeros(6000)), overrides=keys, out="run")
    scaling = json.loads(Path("run/release/features.json").read_text())["scaling"]
    axes = {1: 0, 3: (0, 2, 3), 2: None}[len(shape)]
    assert np.ravel(scaling["centre"]) == pytest.approx(x.mean(axes), rel=0.02)
    assert np.ravel(scaling["spread"]) == pytest.approx(x.std(axes), rel=0.25)
    assert ddpsa_actors.load_predictor("run/release").predict(x[:3]).shape == (3,)
