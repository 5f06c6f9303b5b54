"""A release predicts by itself, and follows from public facts and noisy sums alone."""

import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from support import Recording, interrupt, patients, read_csv, study, tree, write
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, load_predictor
from ddpsa_actors.actors import Cast
from ddpsa_actors.learning.data.dataset import Dataset, Records
from ddpsa_actors.learning.data.records import Column, SourceRecords
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.supplied import NOTHING
from ddpsa_actors.learning.survey.metrics import Measured, Scores
from ddpsa_actors.learning.survey.questions import Rows
from ddpsa_actors.privacy.ledger import Account, ledger_of
from ddpsa_actors.privacy.noise import without_last_bits
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.simulation.assembly.findings import base_outputs, chosen_for, counts_from, features_from
from ddpsa_actors.simulation.assembly.models import at_base_rates, built_in_model, optimizer_for
from ddpsa_actors.simulation.assembly.privacy import guarantee_for, statement_for
from ddpsa_actors.simulation.assembly.statistics import phases_for, variables_of
from ddpsa_actors.simulation.surveying import Sums
from ddpsa_actors.storage.release import Release

FILES = {"model.safetensors", "features.json", "sums.safetensors", "card.html"}


class Opened(Recording):
    _sees_every_sum = True


def text_of(page):
    return " ".join(re.sub("<[^>]*>", " ", Path(page).read_text("utf-8").partition("<body>")[2]).split())


def rebuilt(scenario, schema, opened, monkeypatch):
    """Takes the release from a schema without rows. Each sum that the parties would open is the one in `opened`."""
    monkeypatch.setattr(Plan, "with_central_noise", lambda plan, total, bounds, streams, round, encoded: opened[round])
    guarantee = guarantee_for(scenario, 3, phases=phases_for(scenario, schema))

    def replayed(phase, variables):
        sums, nothing = Sums(phase, scenario, guarantee, NOTHING), [np.zeros((0, 2))] * len(variables)
        rows = Rows(nothing if phase == "evaluation" else [each[:, :1] for each in nothing], np.zeros(3, int), None)
        run_blocking(lambda: sums.take(variables, rows, Streams(123), Cast(), ()))
        return sums

    statistics = replayed("statistics", variables_of(scenario, schema))
    evaluation = replayed("evaluation", [Scores()] if schema.classes else [Measured(), Measured()])
    features, count = (
        features_from(scenario, NOTHING, schema, statistics.findings),
        counts_from(statistics.findings, 3).sum(),
    )
    split = SimpleNamespace(source=schema, sizes=range(3))
    scenario = scenario.with_chosen(chosen_for(scenario, NOTHING, split, features, statistics.findings))
    model, _ = built_in_model(scenario, (len(features.names),), len(schema.classes) or 1)
    at_base_rates(model, base_outputs(scenario, schema, statistics.findings))
    noise = guarantee.release.noise_per_sensitivity * scenario.clipping.bound
    layout, state = Layout(model), {}
    weights, optimizer = layout.weights(), optimizer_for(scenario, NOTHING, layout, None)
    for round in range(1, scenario.training.rounds + 1):
        weights = optimizer.step(
            weights,
            without_last_bits(opened[round], noise) / (scenario.training.sample_rate * int(count)),
            state,
            round,
        )
    layout.load(weights)

    none = Records(np.zeros((0, len(features.names)), np.float32), schema.y)
    description = Dataset(none, np.zeros(3, int), none, none, features, schema.classes, [], None, {}, []).description()
    ledger = ledger_of(Account(guarantee).spent(), {"statistics": statistics.account, "evaluation": evaluation.account})
    privacy = statement_for(scenario, NOTHING, ledger, None, [], [], [])
    return Release(scenario, [], description, model.state_dict(), privacy, statistics, evaluation).files()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_release_is_rebuilt_byte_for_byte_without_the_data(task, monkeypatch):
    table = patients() if task == "classification" else patients().assign(outcome=lambda each: each.age / 30)
    scenario, watching = study(table, {"data.task": task, "training.sample_rate": 0.5, "model.kind": "mlp"}), Opened()
    ddpsa_actors.run(scenario, out="run", observers=[watching])
    written, opened = tree("run/release"), {each.round: each.released for each in watching.outcomes}
    stored = safetensors.numpy.load(written["sums.safetensors"])
    opened |= {int(name.partition("/")[2]): each for name, each in stored.items()}
    shutil.rmtree("sites")
    shutil.rmtree("run")

    classes, y = (["ill", "well"], np.zeros(0, np.int64)) if task == "classification" else ([], np.zeros(0))
    schema = SourceRecords(np.zeros((0, 3)), y, None, [Column("age"), Column("cost"), Column.hashed("ward")], classes)
    assert (written.keys(), len(stored), len(opened)) == (FILES, 6, 16)
    assert rebuilt(scenario, schema, opened, monkeypatch) == {f"release/{name}": each for name, each in written.items()}
    other = rebuilt(scenario, schema, opened | {-3: opened[-3] + np.eye(len(opened[-3]))[0] * 300}, monkeypatch)
    assert all(other[f"release/{name}"] != each for name, each in written.items())


def test_a_copy_predicts_anywhere_as_the_run_does(ddpsa):
    result, new = ddpsa_actors.run(study(keys={"training.rounds": 30}), out="run"), patients(50, seed=1)
    new.loc[0, "ward"], new.loc[1, "ward"] = "Oak", new.ward[1].upper()
    expected, labels = result.predict_proba(new), result.predict(new)
    shutil.copytree("run/release", "elsewhere/model")
    for each in ("run", "sites"):
        shutil.rmtree(each)
    assert not any(str(Path.cwd()).encode() in each or b"0.csv" in each for each in tree("elsewhere").values())
    features = Path("elsewhere/model/features.json")
    features.write_bytes(b"\xef\xbb\xbf" + features.read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_array_equal(load_predictor("elsewhere/model").predict_proba(new), expected)
    finished = ddpsa("predict", "elsewhere/model", write("new.csv", new.to_csv(index=False)), "--out=out.csv")
    assert [row["prediction"] for row in read_csv("out.csv")] == labels.tolist()
    assert "no feature for the category 'Oak'. That counts as none of its categories, in 1 of" in " ".join(
        finished.err.split()
    )
    assert np.mean(labels == new.outcome) > 0.75


@pytest.mark.parametrize("damage", [b"{}", b"[]", b"{", b'{"format": 2}'])
def test_a_damaged_release_gets_a_message(damage):
    ddpsa_actors.run(study(patients(300)), out="run")
    for name in ("model.safetensors", "features.json"):
        write(f"run/release/{name}", damage)
        with pytest.raises(InputError, match="release"):
            load_predictor("run/release")


def test_a_release_runs_only_the_code_that_its_user_names(ddpsa):
    write("mine.py", "from torch import nn\ndef build(): return nn.Linear(8, 2)")
    keys = {
        "model.kind": "custom",
        "model.factory": "mine.py:build",
        "data.categories": {"ward": ["Amber", "Birch", "Cedar"]},
    }
    expected = ddpsa_actors.run(study(keys=keys), out="run").predict("sites/0.csv").tolist()
    features = json.loads(Path("run/release/features.json").read_text())
    features["settings"]["model"]["factory"] = "mine.py:build"
    write("run/release/features.json", json.dumps(features))
    assert "--set model.factory=" in " ".join(ddpsa("predict", "run/release", "sites/0.csv").err.split())
    named = ddpsa("predict", "run/release", "sites/0.csv", "--set=model.factory=mine.py:build", "--json")
    assert (
        named.json["predictions"]
        == load_predictor("run/release", model=nn.Linear(8, 2)).predict("sites/0.csv").tolist()
        == expected
    )


def test_the_card_gives_the_guarantee_the_cohort_and_the_metrics_with_their_errors():
    table = patients(20_000).rename(columns={"cost": "<b>cost</b>"})
    result = ddpsa_actors.run(study(table, {"training.rounds": 30}), out="run")
    card = text_of("run/release/card.html")

    def figure(pattern):
        return [
            float(each.replace(",", "")) for each in re.search(pattern + r" ([\d.,]+)%? ± ([\d.,]+)", card).groups()
        ]

    for words in (
        "One row.",
        "a further row, in any file",
        "fewer than 3 of the 3 servers colluded",
        "input was accepted",
    ):
        assert words in card
    assert float(re.search(r"at most ([\d.]+)%", card)[1]) == pytest.approx(100 * math.exp(2) * 0.01, abs=0.11)
    exact = {"AUC": result.test.auc, "Accuracy": result.test.accuracy, "age mean": table.age.mean()}
    for pattern, value in exact.items():
        found, margin = figure(pattern)
        assert abs(found - value) < 2 * margin < 0.04 * value
    shares = re.search(r"ward unnamed categories of (\d+)%, (\d+)%, (\d+)%", card).groups()
    assert list(map(int, shares)) == pytest.approx([50, 30, 20], abs=2)
    assert "&lt;b&gt;cost&lt;/b&gt;" in card


def test_a_card_says_unknown_where_the_noise_hides_a_figure_or_there_are_no_test_rows():
    ddpsa_actors.run(study(patients(60), {"privacy.epsilon_total": 0.1, "data.split": [1, 0, 0]}), out="run")
    card = text_of("run/release/card.html")
    assert all(f"{each} unknown" in card for each in ("AUC", "Accuracy", "age", "ward"))


def test_a_resumed_run_writes_the_unbroken_runs_release_and_asks_nothing_twice(monkeypatch):
    monkeypatch.setattr("ddpsa_actors.runtime.streams.secrets.token_bytes", bytes)
    scenario, watching = study(patients(600), {"network.loss": 0.02}), Opened()
    whole = ddpsa_actors.run(scenario, out="whole", trace=True)
    interrupt(scenario, 4, trace=True)
    assert not Path("run/release").exists()
    for _ in range(2):
        resumed = ddpsa_actors.resume("run", observers=[watching])
        assert (resumed.privacy, resumed.summary["sums"]) == (whole.privacy, whole.summary["sums"])
        for name in ("trace.jsonl", "ledger.json", *(f"release/{each}" for each in FILES)):
            assert tree("run")[name] == tree("whole")[name], name
    assert [each.round for each in watching.outcomes] == list(range(5, 14))
    assert json.loads(Path("run/trace.jsonl").read_text().partition("\n")[0])["round"] == -1


def test_an_overwrite_takes_the_old_release_away_unless_it_was_edited():
    ddpsa_actors.run(study(patients(300)), out="run")
    card = Path("run/release/card.html").read_bytes()
    write("run/release/card.html", card + b"Ours")
    with pytest.raises(InputError, match=r"card\.html is in the way"):
        ddpsa_actors.run(study(patients(300)), out="run", overwrite=True, seed=0)
    write("run/release/card.html", card)
    ddpsa_actors.run(study(patients(300)), out="run", overwrite=True, seed=0)
    assert not Path("run/release").exists()
