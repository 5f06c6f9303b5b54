import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from support import small

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.simulation.assembly.data import dataset_for

CLEAN = "site,age,ward,outcome\nb,31.5,Zürich,ill\na,40,east,well\nb,-2e1,east,ill\n"
CSV = {"data.source": "csv", "data.path": "t.csv", "data.target": "outcome", "data.task": "classification"}
NPZ = {"data.source": "npz", "data.path": "t.npz"}
IDX = {"data.source": "idx", "data.path": ".", "data.task": "classification"}


def dataset(overrides):
    return dataset_for(small(overrides | {"privacy.covers": "training-rows"}))


def test_a_partition_by_column_makes_one_client_per_value_in_sorted_order():
    Path("t.csv").write_text("site,x,outcome\n10,1,a\n9,2,b\n10,3,a\n")
    found = dataset(CSV | {"data.partition": "column", "data.client_column": "site", "data.split": [1, 0, 0]})
    assert (found.owners, found.sizes.tolist(), found.train.x.tolist()) == (["9", "10"], [1, 2], [[2], [1], [3]])


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
def test_every_record_lands_in_exactly_one_place(partition):
    np.savez("t.npz", x=np.arange(500), y=np.arange(500) % 5)
    found = dataset(NPZ | {"data.partition": partition, "federation.clients": 40})
    assert [len(each.x) for each in (found.train, found.validation, found.test)] == [300, 100, 100]
    assert sorted(np.concatenate([found.train.x, found.validation.x, found.test.x])) == list(range(500))
    assert np.array_equal(found.train.y, found.train.x % 5)
    assert found.sizes.min() >= 1


def test_a_smaller_alpha_skews_the_labels_more():
    np.savez("t.npz", x=np.arange(5000), y=np.arange(5000) % 5)

    def share_of_commonest_label(alpha):
        keys = {"data.partition": "dirichlet", "data.alpha": alpha, "data.task": "classification"}
        found = dataset(NPZ | keys | {"federation.clients": 10})
        return sum(np.bincount(found.train.y[found.rows_of(client)]).max() for client in range(10)) / 3000

    assert share_of_commonest_label(0.05) > 0.6
    assert share_of_commonest_label(1000) < 0.3


def test_scaling_uses_public_numbers_only():
    raw, standard = dataset({}), dataset({"data.scale": "standard"})
    expected = (raw.train.x - raw.validation.x.mean(0)) / raw.validation.x.std(0)
    np.testing.assert_allclose(standard.train.x, expected)
    np.testing.assert_allclose(dataset({"data.scale": "bounds", "data.bounds": [0, 1]}).test.x, 2 * raw.test.x - 1)


def test_bounds_by_column_leave_categories_alone():
    Path("t.csv").write_text(CLEAN, encoding="utf-8")
    keys = CSV | {"data.scale": "bounds", "data.split": [1, 0, 0], "federation.clients": 1}
    assert dataset(keys | {"data.bounds": {"age": [0, 80]}}).train.x[1].tolist() == [1, 0, 0, 0, 1]
    with pytest.raises(InputError, match="Did you mean 'age'"):
        dataset(keys | {"data.bounds": {"ages": [0, 80]}})


def test_npz_inputs_keep_their_shape_and_integers():
    np.savez("t.npz", x=np.ones((10, 4, 2), np.int32), y=np.array(["b", "a"] * 5), client=np.arange(10) % 2)
    found = dataset(NPZ | {"data.task": "classification", "data.partition": "column", "data.split": [1, 0, 0]})
    assert (found.train.x.shape, found.train.x.dtype, found.classes) == ((10, 4, 2), np.int32, ["a", "b"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones(3)}, "arrays x and y"),
        ({"x": np.ones(3), "y": np.ones(4)}, "x has 3 records"),
        ({"x": np.array([[1, np.nan]]), "y": np.ones(1)}, r"x\[0, 1\] is nan, a missing value"),
        ({"x": np.array([{}]), "y": np.ones(1)}, "plain arrays"),
    ],
)
def test_a_bad_npz_is_refused(arrays, message):
    np.savez("t.npz", **arrays)
    with pytest.raises(InputError, match=message):
        dataset(NPZ)


def write_idx(name, array):
    content = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)


@pytest.fixture
def idx_folder():
    write_idx("train-images-idx3-ubyte.gz", np.full((20, 8, 8), 51))
    write_idx("train-labels-idx1-ubyte.gz", np.arange(20) % 3)
    write_idx("t10k-images.idx3-ubyte", np.full((4, 8, 8), 255))
    write_idx("t10k-labels.idx1-ubyte", np.arange(4) % 3)


def test_an_idx_folder_keeps_its_own_test_set(idx_folder):
    found = dataset(IDX | {"data.split": [0.9, 0.1, 0]})
    assert np.array_equal(found.train.x, np.full((18, 1, 8, 8), 0.2, np.float32))
    assert np.array_equal(found.test.x, np.ones((4, 1, 8, 8)))


@pytest.mark.parametrize("kind", ["linear", "mlp", "cnn"])
def test_every_built_in_model_takes_images(idx_folder, kind):
    assert ddpsa_actors.run(small(IDX | {"model.kind": kind})).rounds.completed == 3


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-labels.idx1-ubyte"])
def test_a_truncated_idx_file_is_named(idx_folder, name):
    Path(name).write_bytes(Path(name).read_bytes()[:-2])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        dataset(IDX)


@pytest.mark.parametrize(
    "overrides",
    [
        {"data.samples": 10**11},
        {"model.kind": "mlp", "model.hidden": [10**6, 10**6]},
        {"model.kind": "mlp", "model.hidden": [1000, 1000], "federation.clients": 100, "federation.servers": 100},
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_it_allocates(overrides):
    with pytest.raises(InputError, match=r"training\.memory_gb"):
        ddpsa_actors.run(small(overrides))
