"""With ids, the unit is all the rows of one person, at every site."""

import copy
import json
import math
import re
from pathlib import Path

import dp_accounting
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Recording, interrupt, one_record_loop, patients, tree, write
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import ddpsa_actors
from ddpsa_actors import InputError, load_scenario
from ddpsa_actors.actors import Cast, Client, ClientSteps
from ddpsa_actors.learning.clipped_sums import clipped_sums
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.losses import cross_entropy
from ddpsa_actors.learning.survey.questions import bound_of
from ddpsa_actors.learning.survey.survey import Noise, Opened, Survey
from ddpsa_actors.privacy.clipping import Clipper, Static
from ddpsa_actors.simulation.assembly.arguments import scenario_and_supplied
from ddpsa_actors.simulation.assembly.data import split_for
from ddpsa_actors.simulation.assembly.statistics import rows_of, variables_of
from ddpsa_actors.testing import assert_invariants, check
from ddpsa_actors.threats import attack, audit, probe

STUDY = {
    "data": {"path": "sites/*.csv", "target": "outcome", "person_column": "id"},
    "privacy": {"epsilon_total": 1, "delta": 1e-5},
}
THREE = {"privacy.sites_per_person": 3}
TENSORS = {
    "data": {"task": "classification"},
    "training": {"rounds": 1},
    "clipping": {"method": "static"},
    "privacy": {"mechanism": "gaussian", "noise": "central", "noise_multiplier": 2.0, "delta": 1e-5},
}


def visits(people=900, most=5, sites_each=1, seed=0):
    """Returns three sites' rows in one table."""
    table, draw = patients(people, seed), np.random.default_rng(seed)
    table = table.assign(id=[f"P{n:05}" for n in range(people)]).loc[
        np.arange(people).repeat(draw.integers(1, most + 1, people))
    ]
    table["age"] += draw.normal(size=len(table)).round(1)
    return table.assign(site=(table.index + draw.integers(sites_each, size=len(table))) % 3).sample(
        frac=1, random_state=seed
    )


def dealt(table):
    for site, rows in table.groupby("site"):
        write(f"sites/{site}.csv", rows.drop(columns="site").to_csv(index=False))


def split_of(keys=None, scenario=STUDY, **supplied):
    loaded, supplied = scenario_and_supplied(scenario, {"overrides": keys, **supplied})
    return loaded, split_for(loaded, supplied)


# Clipping


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.wide, self.gain = nn.Embedding(9, 40), nn.Linear(40, 40), nn.Parameter(torch.ones(40))
        self.convolution = nn.Conv1d(3, 2, 2)

    def forward(self, x):
        return self.convolution(self.wide(self.table(x)).tanh() * self.gain).mean(2)


MODELS = {
    "tiny": lambda: (nn.Linear(2, 2), torch.randn(160, 2)),
    "linear": lambda: (nn.Linear(30, 3), torch.randn(160, 30)),
    "mlp": lambda: (nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 2)), torch.randn(160, 30)),
    "tokens": lambda: (Tokens(), torch.randint(9, (160, 3))),
}


def loop_over_people(model, x, y, lengths, counts, groups, order, bound):
    rows = np.array([np.concatenate(each) for each in one_record_loop(model, functional.cross_entropy, x, y)])
    people = np.array([each.mean(axis=0) for each in np.split(rows, np.cumsum(lengths)[:-1])])
    for span in (group.span for group in groups):
        people[:, span] *= np.minimum(1, bound / np.linalg.norm(people[:, span], order, axis=1).clip(min=1e-300))[
            :, None
        ]
    return np.array([each.sum(axis=0) for each in np.split(people, np.cumsum(counts)[:-1])])


@pytest.mark.parametrize(("order", "per"), [(2, "model"), (1, "layer")])
@pytest.mark.parametrize("chunk", [1000, 16])
@pytest.mark.parametrize("lengths", [[1, 1, 2, 2, 3, 40, 1, 5, 5, 100], [1, 2] * 40 + [40]], ids=["sorted", "mixed"])
@pytest.mark.parametrize("name", MODELS)
def test_the_clipped_sum_is_that_of_a_loop_over_people(name, lengths, chunk, order, per):
    (model, x), y, counts = MODELS[name](), torch.arange(160) % 2, np.array([6, 0, len(lengths) - 6])
    engine = GradientEngine(copy.deepcopy(model), cross_entropy, x, y, hides_count=True)
    engine.chunk_records, groups = chunk, engine.layout.groups(per)
    terms = engine, Clipper(Static(), tuple(groups), order), engine.layout.weights(), (x, y), counts
    found = clipped_sums(*terms, np.full(len(groups), 0.3), [2], Draws.of(x, y), np.array(lengths))
    np.testing.assert_allclose(
        found.sums, loop_over_people(model, x, y, lengths, counts, groups, order, 0.3), atol=3e-4
    )
    unclipped = loop_over_people(model, x, y, lengths, counts, groups, order, np.inf)[2]
    np.testing.assert_allclose(found.unclipped[2], unclipped, atol=1e-4)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("size", [1e-25, 1, 1e6, 1e15, 1e30, np.nan])
@pytest.mark.parametrize("outputs", [1, 40])
def test_rows_that_cancel_or_are_extreme_move_a_sum_by_one_bound(outputs, size, order):
    own = torch.randn(4, 50) * size
    x, y = torch.cat([torch.randn(20, 50), own, -own * (1 + 1e-6)]), torch.zeros(28)
    engine = GradientEngine(
        nn.Linear(50, outputs, bias=False), lambda outputs, _: outputs.sum(1), x, y, hides_count=True
    )
    clipper, bound = (
        Clipper(Static(), tuple(engine.layout.groups("model")), order),
        min(1.0, size * 1e-8) if size < 1 else 1.0,
    )

    def total(lengths):
        records, terms = (x[: sum(lengths)], y[: sum(lengths)]), (engine, clipper, engine.layout.weights())
        return clipped_sums(
            *terms, records, np.array([len(lengths)]), np.array([bound]), lengths=np.array(lengths)
        ).sums[0]

    assert np.linalg.norm(total([2] * 10 + [8]).astype(float) - total([2] * 10), order) <= 1.002 * bound


# Neighbours


class Totals(Recording):
    _sees_every_sum = True


@st.composite
def further_person(draw):
    rows, generator = draw(st.sampled_from([1, 7, 1000])), np.random.default_rng(draw(st.integers(0, 99)))
    cells = {"age": [1e300, -1e-300, np.nan, 0.0, 61.5], "cost": [np.nan, 1e12, 3000], "ward": ["new", "Amber", None]}
    own = {
        name: generator.choice(np.array(values, object)[generator.integers(len(values)) :], rows)
        for name, values in cells.items()
    }
    sites = draw(st.integers(1, 3))
    own |= {"outcome": generator.choice(["ill", "well"], rows), "site": generator.integers(sites, size=rows)}
    return pd.DataFrame(own).assign(id=f"Q{draw(st.integers(0, 20))}"), sites


@settings(max_examples=25)
@given(further_person(), st.sampled_from(["column", "iid", "dirichlet"]))
def test_a_person_of_awkward_rows_moves_nobody_else_and_no_sum_past_its_bound(further, partition):
    (own, sites), table = further, visits(120)
    keys = {"data.path": None, "data.partition": partition, "data.ignore": ["site"], "seed": 0, "training.rounds": 1}
    if partition == "column":
        keys |= {"data.client_column": "site", "data.ignore": None, "privacy.sites_per_person": sites}
    tables = table, pd.concat([table[:50], own, table[50:]], ignore_index=True).infer_objects()
    (scenario, small), (_, large) = (split_of(keys, data=each) for each in tables)
    sites = scenario.privacy.sites_per_person

    def sides(split):
        clients = np.arange(3).repeat(split.sizes)
        held_out = zip(split.source.persons[split.test.rows], -1 - split.test_clients, strict=True)
        return {*zip(split.source.persons[split.train], clients, strict=True), *held_out}

    assert sides(small) <= sides(large)
    assert len({side < 0 for _, side in sides(large) - sides(small)}) == 1
    survey, rows = Survey(variables_of(scenario, small.source), 3), [rows_of(scenario, each) for each in (small, large)]
    for number in range(3):
        questions = survey.questions(is_last=number == 2)
        before, after = (each.totals(questions, [0, 1, 2]) for each in rows)
        for order in (1, 2):
            assert np.linalg.norm(after - before, order, axis=1).sum() <= sites * bound_of(questions, order) + 1e-9
        survey.sums.append(Opened(questions, before.sum(axis=0), Noise(1.0), frozenset("a")))

    keys |= {"data.scale": "bounds", "data.bounds": [0, 100], "data.categories": {"ward": ["Amber", "Birch"]}}
    keys |= {"clipping.bound": 0.7, "training.learning_rate": 0.1, "data.split": [1, 0, 0]}
    watchers = Recording(), Recording()
    for each, watcher in zip(tables, watchers, strict=True):
        ddpsa_actors.run(STUDY, overrides=keys, data=each, observers=[watcher])
    before, after = (np.array([update.exact for _, update in sorted(each.updates.items())]) for each in watchers)
    assert np.linalg.norm(after - before, axis=1).max() <= 0.7 / sites * 1.001
    assert 0 < np.linalg.norm(after - before, axis=1).sum() <= 0.7 * 1.001


def test_the_control_moves_a_sum_by_many_bounds():
    x, y = torch.ones(40, 3), torch.zeros(40).long()
    y[0] = 1
    totals = []
    for persons in (None, np.arange(40).clip(max=1)):
        keys = {"data.split": [1, 0, 0], "federation.clients": 1, "clipping.bound": 0.01}
        ddpsa_actors.run(
            TENSORS, overrides=keys, data=(x, y), persons=persons, seed=0, observers=[watcher := Recording()]
        )
        totals.append(np.linalg.norm(watcher.outcomes[0].total) / 0.01)
    assert totals[0] > 30 > 2.01 > totals[1]


# Epsilon


@pytest.mark.parametrize("rate", [1, 0.1])
@pytest.mark.parametrize("sites", [1, 3])
def test_epsilon_is_dp_accountings_and_the_noise_covers_all_of_a_persons_sites(sites, rate):
    data = [(torch.randn(60, 200), torch.arange(60) % 2) for _ in range(3)]
    persons = [np.arange(60) // 4 + 100 * site * (sites == 1) for site in range(3)]
    keys = {
        "training.rounds": 20,
        "training.sample_rate": rate,
        "privacy.sites_per_person": sites,
        "clipping.bound": 0.5,
    }
    result = ddpsa_actors.run(
        TENSORS, overrides=keys, data=data, persons=persons, seed=0, observers=[watcher := Recording()]
    )
    event = dp_accounting.PoissonSampledDpEvent(rate if sites == 1 else 1, dp_accounting.GaussianDpEvent(2.0))
    expected = dp_accounting.pld.PLDAccountant().compose(event, 20).get_epsilon(1e-5)
    assert (result.privacy.unit, result.privacy.epsilon) == ("person", pytest.approx(expected, rel=5e-3))
    assert np.std([each.released - each.total for each in watcher.outcomes]) == pytest.approx(2 * 0.5, rel=0.03)
    assert any("does not amplify" in each for each in result.warnings) == (sites > 1 and rate < 1)
    drawn = np.mean([each.norms.shape[1] for each in watcher.updates.values()])
    assert drawn == pytest.approx(rate * 15 * 0.6, rel=0.4)


def test_a_person_at_several_sites_pays_for_every_round():
    dealt(visits(200))
    keys = {
        "federation.clients_per_round": 1,
        "federation.cohorts": "cyclic",
        "federation.min_clients": 1,
        "training.rounds": 9,
    }
    charged = [ddpsa_actors.run(STUDY, overrides=keys | each).privacy.rounds_charged for each in ({}, THREE)]
    assert charged == [3, 9]


class ClipsEachRow(Client):
    class steps(ClientSteps):
        def clip(self, batch):
            found = super().clip(batch)
            for row, client in enumerate(batch.clients):
                x, y = self.learner.records_of(client)
                terms = self.learner.engine, self.plan.clipper, batch.weights, (x, y), np.array([len(y)]), batch.bounds
                found.sums[row] = clipped_sums(*terms).sums[0]
            return found


@pytest.mark.parametrize(("noise", "sites"), [("central", 1), ("distributed", 3), ("local", 3)])
def test_a_canary_person_is_consistent_and_a_twin_that_clips_each_row_is_violated(noise, sites):
    dealt(visits(200, sites_each=sites))
    keys = {"privacy.noise": noise, "privacy.sites_per_person": sites, "training.rounds": 1, "privacy.epsilon_total": 4}
    honest, twin = (
        audit(STUDY, 3000, overrides=keys, actors=each).summary for each in (None, Cast(client=ClipsEachRow))
    )
    assert (honest["verdict"], honest["violated"], twin["verdict"]) == ("consistent", False, "violated")
    assert honest["lower_bound"] > honest["claimed_epsilon"] / (8 if noise == "local" else 3)


def test_the_audits_of_a_whole_run_and_with_canaries_go_by_person():
    dealt(visits(200, sites_each=3))
    keys = THREE | {"privacy.noise": "central", "training.rounds": 5, "privacy.epsilon_total": 8, "model.kind": "mlp"}
    for report in (audit(STUDY, 1000, whole_run=True, overrides=keys), audit(STUDY, canaries=1000, overrides=keys)):
        assert not report.summary["violated"]
        assert report.summary["lower_bound"] > 1.5


# Ids


def test_ids_match_as_people_write_them_and_too_many_sites_are_refused_with_the_number():
    dealt(visits(200))
    for site, ids in enumerate([["007", "ab-01"], ["7.0", " AB-1"], ["7", "ab-10"]]):
        with Path(f"sites/{site}.csv").open("a") as file:
            file.writelines(f"60,1,Amber,ill,{each}\n" for each in ids)
    with pytest.raises(InputError, match=r"2 people have rows at more sites than .* = 1 allows\. Set it to 3\."):
        split_of()
    assert len(set(split_of(THREE)[1].source.persons)) == 203


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (lambda table: table.assign(id="1.23457E+11"), {}, "has been rounded"),
        (
            lambda table: table.assign(id=table.id.mask(table.age > 70)),
            {"data.missing": "refuse", "data.ignore": ["cost"]},
            "the id is missing",
        ),
        (lambda table: table.drop(columns="id"), {}, r"data\.person_column: 0\.csv has no column 'id'"),
        (
            lambda table: (
                table.assign(outcome=table.outcome.mask(table.id == "P00001", "odd"))
                .sort_values("id")
                .iloc[[*range(1, 9)] * 20 + [*range(300)]]
            ),
            {},
            "one person",
        ),
        (None, {"data.test_path": "test.csv"}, r"data\.test_path shares 1 of its people"),
        (None, {"data.feature_columns": ["age", "id"]}, "no feature"),
        (None, {"privacy.unit": "record"}, "makes a person the unit"),
        (None, {"federation.clients": 5} | THREE, "would only add noise"),
        (None, {"training.local_steps": 2}, "not built for a person"),
        (None, {"compression.method": "random-k", "compression.keep": 0.5}, "not built for a person"),
        (None, {"privacy.bands": 2}, "may be at several"),
        (None, {"adversaries": [{"actors": ["client-0"], "does": "scale"}]}, "not built for a person"),
        (None, {"data.person_column": None, "data.ignore": ["id"], "privacy.unit": "person"}, "needs ids"),
    ],
)
def test_what_would_not_protect_a_person_is_refused(change, keys, message):
    table = visits(200)
    write("test.csv", table[:1].drop(columns="site").to_csv(index=False))
    dealt(change(table) if change else table)
    with pytest.raises(InputError, match=message):
        split_of(keys)


def test_tensors_and_datasets_take_an_id_for_each_record():
    x, y, ids = torch.randn(300, 2), torch.arange(300) % 2, [f"{n % 50:03}" for n in range(300)]
    digests = {
        ddpsa_actors.run(
            TENSORS,
            data=data,
            persons=persons,
            model=nn.Linear(2, 2).apply(lambda each: [nn.init.ones_(p) for p in each.parameters()]),
            seed=0,
        ).digest
        for data, persons in (((x, y), ids), (TensorDataset(x, y), torch.arange(300) % 50))
    }
    assert len(digests) == 1
    for arguments, message in (
        ({"data": (x, y), "persons": ids[1:]}, "persons has 299 ids, and data has 300 records"),
        ({"data": [(x, y), (x + 1, y)], "persons": ids}, "a list with the ids of each"),
        ({"data": (x, y), "persons": [None, *ids[1:]]}, r"persons\[0\] is missing"),
        ({"data": (x, y), "persons": torch.arange(300.0) + 1e9}, "may have been rounded"),
        ({"persons": ids}, "goes with data="),
    ):
        with pytest.raises(InputError, match=message):
            ddpsa_actors.budget(TENSORS, **arguments)
    (reason,) = ddpsa_actors.budget(TENSORS, data=(x, y), persons=ids, test_data=(x + 9, y)).not_publishable
    assert "whose each record is" in reason


@pytest.mark.parametrize(("name", "is_told"), [("patient", True), ("k", True), ("days", False), ("row_id", False)])
def test_an_ignored_column_of_repeated_ids_is_pointed_out(name, is_told):
    table = visits(200).sample(frac=1, random_state=1)
    values = {"patient": table.index, "k": table.id, "days": table.age.round(), "row_id": range(len(table))}[name]
    dealt(table.assign(**{name: values}).drop(columns="id"))
    result = ddpsa_actors.run(
        STUDY, overrides={"data.person_column": None, "data.ignore": [name], "training.rounds": 1}
    )
    assert any(f'data.person_column = "{name}"' in each for each in result.warnings) == is_told


# Whole runs


def test_nobody_is_on_both_sides_and_no_id_is_written():
    draw = np.random.default_rng(0)
    people = pd.DataFrame(draw.normal(size=(200, 40))).add_prefix("x").assign(outcome=draw.integers(2, size=200))
    table = people.assign(id=[f"Secret{n}x" for n in range(200)]).loc[np.arange(200).repeat(10)]
    keys = {"data.path": None, "model.kind": "mlp", "privacy.mechanism": "none", "training.rounds": 100}
    by_row = ddpsa_actors.run(STUDY, overrides=keys | {"data.person_column": None, "data.ignore": ["id"]}, data=table)
    by_person = ddpsa_actors.run(STUDY, overrides=keys, data=table, out="plain")
    assert by_row.test.accuracy > 0.95 > 0.7 > by_person.test.accuracy
    ddpsa_actors.run(STUDY, overrides={"data.path": None}, data=table, out="run", trace=True)
    assert not any(b"secret" + b"1" in each.lower() for each in tree().values())
    assert "All the rows of one person" in Path("run/release/card.html").read_text("utf-8")
    assert len(ddpsa_actors.load_predictor("run/release").predict(people)) == 200


def test_four_keys_and_an_id_train_well_and_count_people():
    dealt(visits(5000))
    result = ddpsa_actors.run(STUDY, out="run")
    assert (result.test.auc > 0.83, result.privacy.publishable, result.warnings) == (True, True, [])
    card = Path("run/release/card.html").read_text("utf-8")
    counts = [float(each.replace(",", "")) for each in re.findall(r"([\d,.]+) ± [\d.]+ people", card)]
    assert counts == pytest.approx([1000, 4000], abs=200)
    assert "id" not in [each["name"] for each in json.loads(Path("run/release/features.json").read_text())["columns"]]


@pytest.mark.parametrize(
    "keys",
    [
        {"sharing.scheme": "secagg", "privacy.noise": "distributed"},
        {"sharing.scheme": "shamir", "sharing.threshold": 2, "network.client_dropout": 0.3},
        {"sharing.scheme": "seeded", "privacy.noise": "servers", "clipping.method": "private-quantile"},
        {"sharing.scheme": "none", "privacy.delta": 0, "training.sample_rate": 0.5},
        {"privacy.mechanism": "skellam", "sharing.bits": 24, "privacy.noise": "distributed"},
        {"privacy.mechanism": "discrete-laplace", "privacy.noise": "central", "defences.verify_sums": True},
    ],
    ids=str,
)
def test_the_invariants_hold_under_every_protocol_and_placement(keys):
    dealt(visits(200, sites_each=3))
    assert_invariants(STUDY, overrides=THREE | {"training.rounds": 12} | keys)


def test_a_run_resumes_and_survives_a_search_for_faults():
    dealt(visits(200, sites_each=2))
    scenario = load_scenario(
        STUDY, {"privacy.sites_per_person": 2, "training.rounds": 8, "training.sample_rate": 0.5, "seed": 0}
    )
    interrupt(scenario, 3)
    assert ddpsa_actors.resume("run").digest == ddpsa_actors.run(scenario).digest
    assert not check(scenario, examples=15).violations


def test_the_attacks_find_people_whom_a_model_has_memorised():
    people, ids = torch.randn(300, 60), torch.arange(300).repeat_interleave(4)
    given = {"data": (people[ids] + 0.3 * torch.randn(1200, 60), (torch.arange(300) % 2)[ids]), "persons": ids}
    keys = {"privacy.mechanism": "none", "model.kind": "mlp", "training.rounds": 60, "training.learning_rate": 0.02}
    ddpsa_actors.run(TENSORS, overrides=keys, seed=0, out="run", **given)
    found = attack("run", 2, **given)
    assert (found.summary["unit"], found.summary["members"] + found.summary["non_members"]) == ("person", 300)
    assert min(found.loss["auc"], found.reference["auc"]) > 0.7
    assert len(set(found.member_scores)) <= found.summary["members"] == len(found.member_rows) / 4

    keys |= {
        "probe.attacks": ["membership"],
        "probe.rounds": 2,
        "coalitions": [{"members": [f"server-{n}" for n in range(3)]}],
    }
    (verdict,) = probe(TENSORS, overrides=keys, **given).summary["coalitions"]
    assert verdict["attacks"]["membership"]["score"] > 0.65
    assert math.isclose(verdict["attacks"]["membership"]["chance"], 0.5)
