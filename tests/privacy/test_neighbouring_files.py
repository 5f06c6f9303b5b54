"""Pairs of inputs that are one row apart, in which that row could decide how the others are read."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import STUDY, write
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

import ddpsa_actors
from ddpsa_actors import InputError, load_scenario
from ddpsa_actors.federation.events import Outcome
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.simulation.assembly.data import split_for

BASE = STUDY | {"data": {"task": "classification"}, "training": {"rounds": 1}}
CSV = {"source": "csv", "path": "t.csv", "target": "t", "missing": "fill"}
NUMBERS = CSV | {"task": "regression"}


def read(keys, **supplied):
    """Returns the schema and the rows, or None for an input that is refused."""
    scenario = load_scenario(BASE, {f"data.{key}": each for key, each in keys.items()} | {"privacy.covers": "all-rows"})
    try:
        split = split_for(scenario, Supplied(**supplied))
    except InputError:
        return None
    rows = [
        (row.tobytes(), float(label))
        for each in split.sources
        for row, label in zip(each.x.astype(float), each.y, strict=True)
    ]
    return (split.source.columns, split.source.classes, len(split.sizes)), Counter(rows)


def assert_one_row_apart(before, after):
    assert before is not None
    if after is not None:
        assert after[0] == before[0]
        assert not before[1] - after[1]


@pytest.mark.parametrize("place", [0, 50, 500])
@pytest.mark.parametrize(
    ("header", "usual", "further", "keys"),
    [
        ("a;b;t", ["1.000;3;1"], "2;12,5;1", NUMBERS),
        ("a;b;t", ["1.250;7,5;1"], "1.5;3;1", NUMBERS),
        ("a;b;t", ["5,123;-9,9;1"], "5,123;-9.9;1", NUMBERS | {"missing_values": ["-9,9", "-9.9"]}),
        ("a;b;t", ["none;3;1"], "4;3;1", NUMBERS),
        ("a,t", ["1,None", "2,1", "3,2"], "0.5,N/a", CSV),
        ("a,t", ["1,None", "2,1", "3,2"], "0.5,mild", CSV | {"positive": [2]}),
        ("a,t", ["1,01", "2,02"], "3,.", CSV | {"positive": [2]}),
        ("a,t", ["1,Yes", "2,No"], "3,yes", CSV | {"positive": ["yes"], "categories": ["t"]}),
        ("a,b,t,", ["1,2,ham,", "3,4,t,"], "0.1,7.7,t,call Jo", CSV),
        ("tags,t", ["p;r;u;w,0", "q;r;u;w,1"], "t;Jo;HIV;x,1", CSV),
        ("a;t", ["5.123;1"] * 19 + ["-9,9;1"], "0.5;1", NUMBERS | {"missing_values": ["-9,9"]}),
        ("a,t", ["None,1", "-9,1"] * 200 + ["mild,1"] * 200, "mild,1", NUMBERS | {"missing_values": [-9]}),
        ("a,t", ["$5,1"], "unknown,1", NUMBERS),
        ("a,t", ["03/04/2020,1"] * 29 + ["25/04/2020,1"], "04/25/2020,1", NUMBERS),
        ("a,b,t", ["1,2,1,", "2,2,1,"], "3,4,5,6", NUMBERS),
        ("1,2,0", ["1,2,0", "3,4,1"], "a,b,t", CSV | {"columns": ["a", "b", "t"], "positive": [1]}),
        ("a,note,t", ["1,x,0"] * 599 + ['2,pipe 12",1'], '2,"sic,0', NUMBERS | {"ignore": ["note"]}),
        (
            "a,s,t",
            ["1,east,0"] * 299 + ["2,west,1"] * 300 + [",north,1"],
            "3,north,0",
            NUMBERS | {"partition": "column", "client_column": "s", "missing": "drop"},
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_one_line_of_a_csv_file_changes_no_other(header, usual, further, keys, place):
    lines = usual * (600 // len(usual))
    write("t.csv", "\n".join([header, *lines]))
    before = read(keys)
    write("t.csv", "\n".join([header, *lines[:place], further, *lines[place:]]))
    assert_one_row_apart(before, read(keys))


def test_one_line_of_a_test_file_does_not_decide_its_decimal_mark():
    write("t.csv", "a;t\n" + "1,5;2,5\n" * 30)
    keys, lines = NUMBERS | {"decimal": ",", "test_path": "test.csv"}, "a,t\n" + "4.321,1\n" * 30
    write("test.csv", lines)
    before = read(keys)
    write("test.csv", lines + '"4,5",1')
    assert_one_row_apart(before, read(keys))


@pytest.mark.parametrize(
    ("usual", "further", "kind"), [([10**17 + 1, 10**17 + 3], None, "Int64"), ([True, False], 1, object)]
)
def test_one_typed_cell_does_not_respell_the_categories(usual, further, kind):
    import pyarrow as pa
    import pyarrow.parquet

    def of(cells):
        keys = NUMBERS | {"categories": ["a"]}
        frame = pd.DataFrame({"a": pd.array(cells, kind), "t": 1.0})
        if kind is object:
            return [read(keys | {"source": "dataframe", "path": None}, data=frame)]
        pa.parquet.write_table(pa.table({"a": cells, "t": frame.t.tolist()}), "t.parquet")
        return read(keys | {"source": "dataframe", "path": None}, data=frame), read(
            keys | {"source": "parquet", "path": "t.parquet"}
        )

    for before, after in zip(of(usual * 20), of([further, *usual * 20]), strict=True):
        assert after is not None
        assert_one_row_apart(before, after)


def published(**arguments):
    result = ddpsa_actors.run(BASE, out="run", overwrite=True, **arguments)
    features = json.loads(Path("run/release/features.json").read_text())
    return {key: features[key] for key in ("classes", "x", "y")}, result


@pytest.mark.parametrize(
    ("labels", "further", "keys", "model"),
    [
        ([0, 1, 2], 7, {"data.missing": "fill"}, nn.Linear(4, 10)),
        ([0.0, 1.0], -1.0, {"data.positive": [1]}, None),
        ([-2, 0, 2], None, {"data.missing": "drop"}, None),
        ([1, 2], 2.5, {"data.task": "regression"}, None),
    ],
)
def test_one_record_of_arrays_changes_no_published_type_or_label(labels, further, keys, model):
    def of(y):
        x = [[1, 2]] * 60 + [[0.5, 2]] * (len(y) - 60)
        return published(data=(x, np.array(y, object)), overrides=keys, model=model)[0]

    assert of(labels * (60 // len(labels))) == of([*labels * (60 // len(labels)), further])


def test_a_held_out_set_with_one_fraction_among_its_labels_is_refused():
    x = np.ones((40, 2))
    with pytest.raises(InputError, match="test_data: y holds fractions"):
        published(data=(x, np.arange(40) % 2), test_data=(x, np.append(np.arange(39) % 2, 0.5)))


class Noisy(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.ones(2) + (torch.randn(2) if index == 399 else 0), index % 2


def padded(records):
    return nn.utils.rnn.pad_sequence([x for x, _ in records], batch_first=True), torch.tensor([y for _, y in records])


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        (Noisy(), "Take the random transforms out"),
        (DataLoader([(torch.ones(2 + n // 39), n % 2) for n in range(40)], 8, collate_fn=padded), "fixed length"),
        (DataLoader(TensorDataset(torch.rand(47, 2), torch.arange(47) % 2), 8, drop_last=True), "drop_last"),
    ],
)
def test_a_dataset_in_which_one_record_moves_the_others_is_not_publishable(data, remedy):
    privacy = ddpsa_actors.run(BASE, data=data, out="run").privacy
    assert [remedy in each for each in privacy.not_publishable] == [True]
    assert "Epsilon takes as public whatever the reasons against publishing name." in privacy.notes
    assert not Path("run/release").exists()


def test_categories_count_as_declared_only_for_the_column_that_was_named():
    table = pd.DataFrame({"Q1": ["a", "b"] * 20, "q1": ["c", "d"] * 20, "t": [0, 1] * 20})
    keys = {"data.target": "t", "data.categories": {"Q1": ["a", "b"]}}
    (reason,) = ddpsa_actors.run(BASE, data=table, overrides=keys, model=nn.Linear(4, 2)).privacy.not_publishable
    assert "'q1'" in reason


def test_a_model_that_draws_in_evaluation_draws_in_secret():
    class Tossing(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 0 + functional.dropout(torch.ones_like(x)) + torch.randn_like(x)

    x, y = torch.rand(3000, 2), torch.arange(3000) % 2
    keys = {"privacy.epsilon_total": 1000}
    cards = []
    for _ in range(3):
        published(data=(x, y), model=Tossing(2, 2), overrides=keys)
        cards.append(
            float(re.search(r"Accuracy</th><td>([\d.]+)", Path("run/release/card.html").read_text("utf-8"))[1])
        )
    assert np.ptp(cards) > 0.005


def test_the_first_record_of_a_file_without_a_header_does_not_choose_the_separator():
    keys, lines = CSV | {"columns": ["t", "a"]}, "a;1,5\nb;2,5\n" * 30
    write("t.csv", lines)
    before = read(keys)
    write("t.csv", "a;2\n" + lines)
    assert_one_row_apart(before, read(keys))
    assert read(keys | {"separator": ";"})[0][1] == ["a", "b"]


@pytest.mark.parametrize(("cells", "form"), [([True, False], None), ([123456789, 123456791], "numpy")])
def test_a_hugging_face_column_whose_type_one_gap_would_change_is_not_publishable(cells, form):
    import datasets

    def is_publishable(own):
        data = datasets.Dataset.from_dict({"a": own, "t": [0, 1] * 100}).with_format(form)
        return ddpsa_actors.budget(
            BASE, data=data, overrides={"data.target": "t", "data.categories": ["a"]}
        ).publishable

    assert [is_publishable(cells * 100), is_publishable([None, *cells * 100][:200])] == [True, False]


@pytest.mark.parametrize("records", [47, 48])
def test_a_loader_that_picks_by_count_is_not_publishable_at_any_count(records):
    dataset = TensorDataset(torch.rand(records, 2), torch.arange(records) % 2)
    loaders = {
        DataLoader(dataset, 8, drop_last=True): False,
        DataLoader(dataset, sampler=torch.utils.data.DistributedSampler(dataset, 2, 0)): False,
        DataLoader(dataset, 8, drop_last=True, shuffle=True): True,
    }
    keys = {"data.labels": [0, 1]}
    assert [ddpsa_actors.budget(BASE, data=each, overrides=keys).publishable for each in loaders] == [*loaders.values()]


def first_sum(**arguments):
    class Watch(ddpsa_actors.Observer):
        def measured(self, actor, event):
            if isinstance(event, Outcome):
                self.total = event.total

    keys = {
        "privacy.noise": "central",
        "data.split": [1, 0, 0],
        "seed": 0,
        "training.learning_rate": 0.1,
        "privacy.covers": "all-rows",
    }
    ddpsa_actors.run(BASE, overrides=keys | arguments.pop("keys"), observers=[watch := Watch()], **arguments)
    return watch.total


def test_the_size_of_one_site_moves_no_other_sites_unstable_steps():
    draw = np.random.default_rng(0)
    *sites, last = [
        pd.DataFrame(30 * draw.normal(size=(rows, 4)), columns=[*"abcd"]).assign(t=draw.integers(2, size=rows))
        for rows in [10] * 250 + [37]
    ]
    keys = {"data.target": "t", "data.missing": "drop", "data.scale": "none", "privacy.unit": "client"}
    keys |= {"training.local_steps": 50, "clipping.bound": 1}
    absent, present = (first_sum(data=[*sites, each], keys=keys) for each in (last.assign(a=np.nan), last))
    assert 0.5 < np.linalg.norm(absent - present) < 1.001


def test_the_number_of_rows_does_not_decide_which_gradients_overflow():
    draw = np.random.default_rng(0)
    x, y = draw.normal(size=(2049, 15)).astype(np.float32), draw.integers(2, size=2049)
    x[:1024, 0] = np.finfo(np.float32).min
    before, after = (first_sum(data=(x[:rows], y[:rows]), keys={}) for rows in (2048, 2049))
    assert np.linalg.norm(before - after) < 1.001


def test_a_validation_row_does_not_decide_whether_the_card_has_metrics():
    class Trimming(nn.Linear):
        def forward(self, x):
            return super().forward(x), x[:, : int((x != 0).sum())]

    x, y = torch.rand(3000, 4) + 1, torch.arange(3000) % 2
    validation = torch.cat([x[:9], torch.tensor([[1.0, 1, 0, 0]])]), y[:10]
    arguments = {"model": Trimming(4, 2), "loss": lambda outputs, y: functional.cross_entropy(outputs[0], y)}
    published(data=(x, y), validation_data=validation, **arguments)
    assert re.search(r"AUC</th><td>0\.[45]", Path("run/release/card.html").read_text("utf-8"))


def test_the_card_counts_only_the_sites_that_answered():
    sites = [(torch.rand(rows, 2), torch.arange(rows) % 2) for rows in (5000, 500, 500)]
    keys = {"faults": [{"kind": "crash", "actor": "client-0"}], "privacy.noise": "local", "privacy.epsilon_total": 50}
    published(data=sites, overrides=keys)
    said = re.search(
        r"has ([\d.]+) ± [\d.]+ rows at the 2 sites that", Path("run/release/card.html").read_text("utf-8")
    )
    assert float(said[1]) == pytest.approx(600, abs=70)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"privacy.unit": "client"}, "no real site"),
        ({"faults": [{"kind": "crash", "actor": "server-0", "rounds": [1]}]}, "No round of training"),
    ],
)
def test_there_is_no_release_of_made_up_sites_or_of_an_untrained_model(keys, reason):
    privacy = ddpsa_actors.run(BASE, data=(torch.rand(99, 2), torch.arange(99) % 2), overrides=keys, out="run").privacy
    assert [reason in each for each in privacy.not_publishable] == [True]
    assert not Path("run/release").exists()


def test_the_training_records_are_no_test_set_for_a_release():
    x, y = torch.rand(99, 2), torch.arange(99) % 2
    (reason,) = ddpsa_actors.budget(BASE, data=(x, y), test_data=(x.flip(0), y.flip(0))).not_publishable
    assert "Most test rows also train" in reason


def test_one_fraction_does_not_move_the_rows_that_hold_minus_zero():
    def held_out(*further):
        write("t.csv", "\n".join(["a,t", *["-0,1", "0,1"] * 300, *further]))
        return split_for(
            load_scenario(BASE, {f"data.{key}": each for key, each in NUMBERS.items()}), Supplied()
        ).test.rows

    assert len(held_out()) == len({*held_out("0.5,1")} - {600})


def test_one_missing_mark_changes_neither_the_labels_nor_the_type_of_arrays():
    def of(x, y, **keys):
        scenario = load_scenario(
            BASE, {"data.missing": "drop", "data.missing_values": ["?", 255], "privacy.covers": "all-rows"} | keys
        )
        source = split_for(scenario, Supplied(data=(np.array(x, np.uint8), pd.Series(y, dtype=object)))).source
        return source.classes, source.x.dtype, source.y[:60].tolist()

    x, y = [[1, 2]] * 60, [1, 2] * 30
    assert of(x, y) == of([*x, [1, 2]], [*y, "?"]) == of([*x, [255, 2]], [*y, 1])
    y, keys = [0, 1, -100] * 20, {"data.positive": [1]}
    assert of(x, y, **keys)[2] == of([*x, [1, 2]], [*y, -1], **keys)[2] == y


def test_the_weights_of_a_release_lie_on_a_grid_that_no_row_moves():
    x, y = torch.rand(200, 3, dtype=torch.float64), torch.arange(200) % 2
    model = nn.Linear(3, 2).double()
    nn.init.zeros_(model.weight)
    keys = {"training.optimizer": "sgd", "training.learning_rate": 1.0, "privacy.noise": "central"}
    weights = published(data=(x, y), model=model, overrides=keys)[1].model.weight.detach().flatten().abs().numpy()
    multiples = (weights / weights.max())[:, None] * np.arange(1, 20_000)
    assert np.abs(multiples - multiples.round()).max(axis=0).min() < 1e-7
