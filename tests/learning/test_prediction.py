import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import UNPROTECTED, own_files, read_csv, small, write
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, load_predictor
from ddpsa_actors.learning.data.features import Features
from ddpsa_actors.storage.migrations.models import columns_behind

KEYS = UNPROTECTED | {
    "data": {"source": "csv", "path": "t.csv", "target": "outcome", "task": "classification", "scale": "standard"},
    "training.learning_rate": 0.3,
    "privacy.covers": "training-rows",
}


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"age": generator.normal(60, 9, 200).round(), "ward": generator.choice(["east", "west"], 200)})
    frame["outcome"] = np.where(frame.age > 60, "=ill", "well")
    frame.to_csv("t.csv", index=False)
    return frame


def trained(**keys):
    return ddpsa_actors.run(small(KEYS | {f"data.{key}": value for key, value in keys.items()}), out="run")


def test_new_rows_get_the_runs_own_scaling_levels_and_fill_values(table, ddpsa):
    result = trained(missing="fill")
    Path("t.csv").unlink()
    write("new.csv", "New patients\nid;Ward;AGE\n=1+1;west;71,5\n007;north;?\n")
    scaling = json.loads(Path("run/data.json").read_text())["scaling"]
    x = torch.tensor([[(71.5 - scaling["centre"][0]) / scaling["spread"][0], 0, 0, 1, 0], [0, 1, 0, 0, 0]])
    expected = result.model(x).detach().softmax(1).numpy()

    finished = ddpsa("predict", "run", "new.csv", "--json", "--out", "scored.csv")
    np.testing.assert_allclose(finished.json["probabilities"], expected, rtol=1e-5)
    assert finished.json["predictions"] == [["=ill", "well"][each] for each in expected.argmax(1)]
    assert "no category 'north'" in finished.err
    first, second = read_csv("scored.csv")
    assert (first["row"], first["prediction"], first["id"], second["id"]) == ("3", "'=ill", "'=1+1", "007")
    frame = pd.DataFrame({"age": [71.5, None], "ward": ["west", "north"]})
    for predictor in (result, load_predictor("run")):
        np.testing.assert_allclose(predictor.predict_proba(frame), expected, rtol=1e-5)


def test_filled_rows_are_counted_and_one_without_any_value_is_named(table, ddpsa):
    trained(missing="fill")
    assert ddpsa("predict", "run", "t.csv", "--json").json["warnings"] == []
    write("new.csv", "age,ward\n-,-\n50,east\n,west\n")
    filled, empty = ddpsa("predict", "run", "new.csv", "--json").json["warnings"]
    assert "2 of 3 rows have a missing value" in filled
    assert "in 1 of them, first in row 2" in empty


def test_a_row_with_a_gap_keeps_its_place_where_such_rows_were_dropped(table, ddpsa):
    result = trained(missing="drop")
    write("new.csv", "age,ward\n,east\n99,east\n")
    assert ddpsa("predict", "run", "new.csv", "--json").json["predictions"] == [None, "=ill"]
    assert result.predict("new.csv").tolist() == [None, "=ill"]


def test_a_file_without_a_header_may_lack_the_target(table):
    table.to_csv("t.csv", index=False, header=False)
    table[["age", "ward"]].to_csv("new.csv", index=False, header=False)
    result = trained(columns=list(table))
    assert result.predict("new.csv").tolist() == result.predict("t.csv").tolist() == result.predict(table).tolist()
    assert (result.predict("new.csv") == table.outcome).mean() > 0.8


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("age\n50\n", [], "lacks columns that the model reads: ['ward']"),
        ("50,east\n", [], "names the model's columns"),
        ("age,ward\n?,east\n", [], "row 2, column 'age'"),
        ("age,ward\nold,east\n", [], "'old' is not a number"),
        ("age,ward\n50,east\n", ["--out", "new.csv", "--overwrite"], "new.csv is in the way"),
    ],
)
def test_rows_that_cannot_be_scored_are_named(table, ddpsa, text, arguments, message):
    trained()
    finished = ddpsa("predict", "run", write("new.csv", text), *arguments)
    assert (finished.code, message in finished.err) == (2, True), finished.err


def test_a_factorys_model_is_rebuilt_only_from_the_code_that_trained_it(ddpsa):
    result = ddpsa_actors.run(small(own_files()), out="run")
    found = ddpsa("predict", "run", write("new.csv", "x\n0.5\n"), "--json").json
    assert (found["predictions"], found["probabilities"]) == ([result.model(torch.tensor([[0.5]])).item()], None)
    write("in/mine.py", Path("in/mine.py").read_text().replace("Tanh", "ReLU"))
    assert "mine.py has changed" in ddpsa("predict", "run", "new.csv").err


def test_a_model_from_python_is_passed_again_and_takes_arrays(ddpsa):
    x, scenario = torch.randn(50, 3, 2), small({"data.task": "classification", "data.scale": "standard"})

    def own():
        return {"model": nn.Sequential(nn.Flatten(), nn.Linear(6, 1), nn.Sigmoid()), "loss": nn.BCELoss()}

    result = ddpsa_actors.run(scenario, data=(x, np.array([-5, 5] * 25)), out="run", **own())
    np.savez("new.npz", x=x)
    assert "load_predictor('run', model=..., loss=...)" in ddpsa("predict", "run", "new.npz").err
    np.testing.assert_array_equal(load_predictor("run", **own()).predict_proba("new.npz"), result.predict_proba(x))
    assert set(result.predict(x).tolist()) <= {-5, 5}
    with pytest.raises(InputError, match=r"shape \[3, 2\], and these have \[6\]"):
        result.predict(x.flatten(1))


def test_of_several_keys_that_cannot_be_set_the_first_is_named():
    result, keys = ddpsa_actors.run(small()), ["data.scale", "seed", "model.kind"]
    for order in (keys, keys[::-1]):
        with pytest.raises(InputError, match=f"^{order[0]} cannot be set"):
            result.predict(np.zeros((1, 2)), dict.fromkeys(order, 1))


def test_a_description_of_format_1_gives_the_same_features(table):
    trained()
    description = json.loads(Path("run/data.json").read_text())
    migrated = {"scaling": description["scaling"], "columns": columns_behind(description["features"])}
    old, new = Features.described_by(migrated), Features.described_by(description)
    assert old.columns == new.columns
    assert old.description() == new.description() == {key: description[key] for key in new.description()}
