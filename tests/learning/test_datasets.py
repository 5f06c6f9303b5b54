"""Torch's and Hugging Face's datasets, and lists of clients, against the same records as arrays."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from support import NO_NOISE, interrupt, small
from torch import nn
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    StackDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.learning.data import dataset_reader as reading
from ddpsa_actors.studies import resume_sweep, sweep
from ddpsa_actors.threats import probe

CLASSES = {"data.task": "classification"}
X, Y = torch.randn(90, 4, 40, generator=torch.Generator().manual_seed(1)), torch.arange(90) % 3
SITES = np.repeat(np.arange(12), [24, *[6] * 11])


class Listed(Dataset):
    def __init__(self, records):
        self.records, self.reads = list(records), 0

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        self.reads += 1
        return self.records[index]


class Streamed(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def pairs(x=X, y=Y):
    return Listed(zip(x, y.tolist(), strict=True))


def hugging_face(**columns):
    import datasets

    return datasets.Dataset.from_dict({name: np.asarray(each) for name, each in columns.items()})


def run(data, keys=None, **options):
    return ddpsa_actors.run(small(CLASSES), overrides=keys, data=data, **options)


TARGET = {"data.target": "label"}
FORMS = {
    "TensorDataset": lambda: (TensorDataset(X, Y), {}),
    "Dataset": lambda: (pairs(), {}),
    "of NumPy arrays": lambda: (pairs(X.numpy()), {}),
    "Subset": lambda: (Subset(TensorDataset(X.flip(0), Y.flip(0)), range(89, -1, -1)), {}),
    "IterableDataset": lambda: (Streamed(lambda: zip(X, Y, strict=True)), {}),
    "of dicts": lambda: (Listed({"pixels": x, "labels": y} for x, y in zip(X, Y, strict=True)), {}),
    "shuffled DataLoader": lambda: (DataLoader(pairs(), 7, shuffle=True, drop_last=True), {}),
    "collate_fn": lambda: (DataLoader(Listed(range(90)), 7, collate_fn=lambda rows: (X[rows], Y[rows])), {}),
    "own batches": lambda: (DataLoader(Listed(zip(X.split(40), Y.split(40), strict=True)), None), {}),
    "Hugging Face": lambda: (hugging_face(pixels=X, label=Y), TARGET),
    "Hugging Face, as torch": lambda: (hugging_face(pixels=X, label=Y).with_format("torch"), TARGET),
    "Hugging Face, streamed": lambda: (hugging_face(pixels=X, label=Y).to_iterable_dataset(), TARGET),
    "Hugging Face, in a loader": lambda: (DataLoader(hugging_face(pixels=X, label=Y).with_format("torch"), 8), {}),
    "Hugging Face, with text": lambda: (
        hugging_face(pixels=X, label=Y, note=["a"] * 90),
        TARGET | {"data.ignore": ["note"]},
    ),
}


@pytest.mark.parametrize("scale", ["none", "standard"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_digest_and_the_predictions_of_arrays(form, scale):
    (data, keys), before = FORMS[form](), X.clone()
    expected, found = run((X, Y), {"data.scale": scale}), run(data, keys | {"data.scale": scale})
    assert (found.digest, found.test) == (expected.digest, expected.test)
    assert found.predict(data).tolist() == expected.predict(X).tolist()
    assert torch.equal(X, before)


@pytest.mark.parametrize("form", ["TensorDataset", "shuffled DataLoader", "Hugging Face"])
def test_held_out_sets_take_the_same_forms(form):
    data, keys = FORMS[form]()
    training = (-X, Y) if not keys else hugging_face(pixels=-X, label=Y)
    found = run(training, keys, validation_data=data, test_data=data)
    expected = run((-X, Y), validation_data=(X, Y), test_data=(X, Y))
    assert (found.digest, found.validation, found.test) == (expected.digest, expected.validation, expected.test)


def test_a_list_of_clients_gives_the_digest_of_a_client_column():
    expected = run((X, Y, SITES), {"data.partition": "column"}, test_data=(-X, Y, SITES))
    makers = itertools.cycle([lambda x, y: (x, y), TensorDataset, pairs, lambda x, y: DataLoader(pairs(x, y), 2)])
    clients, tests = ([next(makers)(x[site == SITES], Y[site == SITES]) for site in range(12)] for x in (X, -X))
    found = run(clients, test_data=tests)
    assert (found.digest, found.by_client) == (expected.digest, expected.by_client)
    assert found.predict(clients).tolist() == expected.predict(X).tolist()


@pytest.mark.parametrize("count", [2, 3, 12])
def test_a_list_of_tables_gives_the_digest_of_a_client_column(count):
    import datasets

    table = pd.DataFrame({"a": X[:, 0, 0].double(), "ward": [*"xyz"] * 30, "label": Y.flip(0)})
    sites = np.arange(90) * count // 90
    keys = TARGET | {"data.partition": "column", "data.client_column": "site"}
    expected, frames = run(table.assign(site=sites), keys), [table[sites == site] for site in range(count)]
    for clients in (frames, [datasets.Dataset.from_pandas(each, preserve_index=False) for each in frames]):
        found = run(clients, TARGET)
        assert (found.digest, found.by_client) == (expected.digest, expected.by_client)
        assert found.predict(clients).tolist() == expected.predict(table).tolist()


def test_two_tables_without_a_common_column_are_still_x_and_y():
    x, y = pd.DataFrame(X[:, 0, :3].numpy(), columns=[*"abc"]), pd.DataFrame({"y": Y})
    assert run([x, y]).digest == run((x.to_numpy(), y.to_numpy())).digest


class TwoInputs(nn.Linear):
    def forward(self, first, second):
        return super().forward(first * second)


def test_records_of_several_tensors_go_by_position_or_keyword():
    model, first, second = TwoInputs(40, 3), X[:, 0], X[:, 1]
    expected = run(((first, second), Y), model=model).digest
    assert run(pairs(zip(first, second, strict=True)), model=model).digest == expected
    assert (
        run(pairs({"second": b, "first": a} for a, b in zip(first, second, strict=True)), model=model).digest
        == expected
    )
    assert run(hugging_face(second=second, first=first, label=Y), TARGET, model=model).digest == expected


def test_a_sweep_a_resume_a_probe_and_a_budget_take_datasets_and_read_them_once():
    def clients():
        return [pairs(X[site::4], Y[site::4]) for site in range(4)]

    expected, data = run(clients()).digest, clients()
    summary = sweep(small(CLASSES | {"sweep.seed": [0, 1]}), "sweep", data=data)
    assert (summary["runs"][0]["digest"], [each.reads for each in data]) == (expected, [23, 23, 22, 22])
    assert resume_sweep("sweep", data=clients())["failures"] == []
    with pytest.raises(InputError, match="data is not what the sweep"):
        resume_sweep("sweep", data=clients()[::-1])
    interrupt(small(CLASSES), 1, data=clients())
    assert ddpsa_actors.resume("run", data=clients()).digest == expected
    assert probe(small(CLASSES | {"probe.trials": 20}), data=clients()).summary["coalitions"]
    assert ddpsa_actors.budget(small(CLASSES), data=clients()).epsilon == pytest.approx(3)


class Jittered(Listed):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.rand(1 + int(x.sum() > 99)).sum() + random.random() + np.random.rand(), y


def test_random_transforms_are_drawn_once_alike_in_every_run_and_apart_for_each_record():
    def read(x, name="data"):
        return reading.read_dataset(Jittered(zip(x, Y, strict=True)), name, 1).arrays[reading.X]

    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, large = read(X), X.clone()
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    large[3] += 9  # This record draws more than it did.
    assert np.array_equal(read(large)[4:], first[4:])
    assert not np.array_equal(read(X, "test_data"), first)
    assert "one draw of its random transforms" in run(Jittered(zip(X, Y, strict=True))).warnings[0]
    assert not any("draw" in each for each in run(pairs()).warnings)


class AugmentsTheRareClass(Listed):
    def __init__(self, records, draw):
        super().__init__(records)
        self.draw, self.transform = draw, SimpleNamespace(numpy=np.random.default_rng(), torch=torch.Generator())

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + (self.draw(self.transform) if y == 1 else 0), y


GENERATOR = np.random.default_rng()
DRAWS = {
    "a global": lambda own: GENERATOR.random(),
    "Python": lambda own: random.random(),
    "NumPy": lambda own: np.random.rand(),
    "torch": lambda own: torch.rand(()),
    "its own, of NumPy": lambda own: own.numpy.random(),
    "its own, of torch": lambda own: torch.rand((), generator=own.torch),
}
READERS = {
    "itself": lambda dataset: dataset,
    "streamed": lambda dataset: Streamed(lambda: map(dataset.__getitem__, range(90))),
    "in a loader": lambda dataset: DataLoader(dataset, 8, collate_fn=lambda some: default_collate(some)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("draw", DRAWS)
def test_one_flipped_label_changes_one_record_although_only_some_records_draw(draw, reader):
    def read(y):
        dataset = AugmentsTheRareClass(zip(X, y.tolist(), strict=True), DRAWS[draw])
        return reading.read_dataset(READERS[reader](dataset), "data", 1).arrays[reading.X]

    flipped = Y.clone()
    flipped[1] = 0
    usual = read(Y)
    assert np.flatnonzero((usual != read(flipped)).any(axis=(1, 2))).tolist() == [1]
    assert len(np.unique((usual - X.numpy())[Y == 1, 0, 0].round(5))) == 30


def test_a_transform_of_a_hugging_face_dataset_gets_each_record_alone():
    def centred(batch):
        pixels = torch.tensor(batch["pixels"])
        return {"pixels": pixels - 0.5 * pixels.mean(0), "label": batch["label"]}

    assert run(hugging_face(pixels=X, label=Y).with_transform(centred), TARGET).digest == run((X / 2, Y)).digest


class Balancing(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(torch.randint(10, 40, [30]))


SAMPLERS = {
    "SubsetRandomSampler": (lambda: {"sampler": SubsetRandomSampler([9, 3, 70, 3])}, [3, 9, 70]),
    "a list": (lambda: {"sampler": np.array([9, 3, 70])}, [3, 9, 70]),
    "batch_sampler": (lambda: {"batch_sampler": [[5, 2], [8]]}, [2, 5, 8]),
    "BatchSampler": (lambda: {"batch_sampler": BatchSampler(range(20, 30), 4, False)}, range(20, 30)),
    "drop_last": (lambda: {"batch_size": 7, "drop_last": True}, range(84)),
    "weights": (lambda: {"sampler": WeightedRandomSampler([0, 1, 99, 0, 1], 500)}, [1, 2, 4]),
    "with replacement": (lambda: {"sampler": Balancing()}, range(10, 40)),
    "batch_size=None": (lambda: {"sampler": BatchSampler(range(50), 8, False), "batch_size": None}, range(50)),
}


class Sliced(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, rows):
        return X[rows], Y[rows]


@pytest.mark.parametrize("dataset", [Sliced(), TensorDataset(X, Y)])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_loader_gives_once_each_record_that_its_sampler_covers(name, dataset):
    options, rows = SAMPLERS[name]
    found = reading.read_dataset(DataLoader(dataset, **options()), "data", 1)
    assert np.array_equal(found.arrays[reading.X], X[list(rows)])
    assert f"The {len(rows)} records that it covers, of its dataset's 90" in found.warnings[0]


@pytest.mark.parametrize("clients", [3, 4])
def test_loaders_that_divide_one_dataset_give_each_client_its_part(clients):
    dataset = pairs()
    samplers = [DistributedSampler(dataset, clients, rank) for rank in range(clients)]
    parts = [sorted(list(each)[: len(range(rank, 90, clients))]) for rank, each in enumerate(samplers)]
    assert sorted(itertools.chain(*parts)) == list(range(90))
    found = run([DataLoader(dataset, 5, sampler=each) for each in samplers])
    assert found.digest == run([(X[rows], Y[rows]) for rows in parts]).digest


class Part(Dataset):
    def __init__(self, dataset, idxs):
        self.dataset, self.idxs = dataset, idxs

    def __len__(self):
        return len(self.idxs)

    def __getitem__(self, index):
        return self.dataset[self.idxs[index]]


class Doubled(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return 2 * x + (GENERATOR.random() if y == 1 else 0), y


class Arrays(Dataset):
    def __init__(self, x, y, **more):
        vars(self).update(x=x, y=y, **more)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def test_a_global_generator_in_getitem_is_seeded_for_each_record():
    usual, flipped = (reading.read_dataset(Doubled(pairs(X, y)), "data", 1) for y in (Y, Y * (torch.arange(90) != 1)))
    assert np.flatnonzero((usual.arrays[reading.X] != flipped.arrays[reading.X]).any(axis=(1, 2))).tolist() == [1]


def two_crops(records):
    x, y = default_collate(records)
    return torch.cat([x, -x]), torch.cat([y, y])


TABLE = pd.DataFrame({"a": X[:, 0, 0].numpy(), "label": Y.numpy()})
REPEATING = {
    "ConcatDataset": lambda whole: ConcatDataset([whole, Subset(whole, [7] * 19)]),
    "Subsets": lambda whole: [Subset(whole, range(50)), Subset(Subset(whole, range(49, 90)), range(30))],
    "a class like Subset": lambda whole: [Part(whole, [*range(50)]), Part(whole, [*range(49, 90)])],
    "wrappers": lambda whole: ConcatDataset([whole, *(Doubled(Subset(whole, [7, 8])) for _ in range(3))]),
    "a class of arrays": lambda whole: [Arrays(X[:50], Y[:50]), Arrays(X[49:], Y[49:].clone())],
    "StackDataset": lambda whole: [StackDataset(X, Y), StackDataset(X, Y)],
    "a list": lambda whole: DataLoader(whole.records * 2),
    "twice": lambda whole: [whole, whole],
    "loaders": lambda whole: [DataLoader(whole, sampler=range(50)), DataLoader(whole, sampler=range(49, 90))],
    "a chain": lambda whole: ChainDataset([Streamed(lambda: iter(whole.records))] * 2),
    "views of one tensor": lambda whole: [(X[:50], Y[:50]), TensorDataset(X[49:], Y[49:])],
    "views of one table": lambda whole: [TABLE.iloc[:50], TABLE.iloc[49:]],
    "Hugging Face": lambda whole: [
        (own := hugging_face(pixels=X, label=Y)).select([3, 1, 50]),
        own.select(range(50, 90)),
    ],
    "collate_fn": lambda whole: DataLoader(whole, 4, collate_fn=two_crops),
}


@pytest.mark.parametrize("name", REPEATING)
def test_a_record_that_would_count_twice_is_refused_under_a_claim_of_epsilon(name):
    data, keys = REPEATING[name](pairs()), TARGET if name in ("views of one table", "Hugging Face") else {}
    with pytest.raises(InputError, match="cover each copy alone"):
        run(data, keys)
    assert any("record" in each for each in run(data, keys | NO_NOISE).warnings)


def test_rows_that_are_merely_equal_are_no_repeats():
    for data in ([pairs(), pairs()], [(X, Y), (X.clone(), Y)], (X[[0, 1] * 45], Y), (X[:1].expand(90, -1, -1), Y)):
        assert run(data).privacy.guaranteed
    for more in ({"dataset": "name", "indices": range(90)}, {"dataset": pairs(), "indices": [(0, 1)] * 90}):
        assert run(Arrays(X, Y, **more)).privacy.guaranteed
    mask = torch.ones(45, 40)
    clients = [({"first": mask, "second": X[rows, 0]}, Y[rows]) for rows in (slice(45), slice(45, 90))]
    assert run(clients, model=TwoInputs(40, 3)).privacy.guaranteed
    samplers = [DistributedSampler(dataset := pairs(), 4, rank, shuffle=False) for rank in range(4)]
    assert run([DataLoader(dataset, 23, sampler=each, drop_last=True) for each in samplers]).privacy.guaranteed
    assert run([TABLE, TABLE.copy()], TARGET).privacy.guaranteed


def test_a_loader_without_a_batch_size_never_takes_tokens_for_records():
    tokens = TensorDataset(*torch.randint(9, (2, 100, 16)))
    loader = DataLoader(tokens, sampler=BatchSampler(RandomSampler(tokens), 8, False), batch_size=None)
    assert reading.read_dataset(loader, "data", 1).arrays[reading.X].shape == (100, 16)
    with pytest.raises(InputError, match="If an item is one sequence"):
        run(DataLoader(tokens, batch_size=None))


def in_one_buffer():
    record = {"pixels": np.empty((4, 40), np.float32), "labels": torch.zeros((), dtype=torch.int64)}
    for x, y in zip(X, Y, strict=True):
        record["pixels"][:], record["labels"][...] = x.numpy(), y
        yield record


def halves():
    return [Streamed(lambda rows=rows: zip(X[rows], Y[rows], strict=True)) for rows in (slice(45), slice(45, 90))]


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (lambda: Streamed(in_one_buffer), {}),
        (lambda: DataLoader(Streamed(in_one_buffer), 8, collate_fn=lambda some: default_collate(some)), {}),
        (lambda: ChainDataset(halves()), {}),
        (lambda: Listed({"x": x, "outcome": y} for x, y in zip(X, Y, strict=True)), {"data.target": "outcome"}),
        (
            lambda: Listed({"x": x, "about": {"file": "a"}, "outcome": y} for x, y in zip(X, Y, strict=True)),
            {"data.target": "outcome", "data.ignore": ["about"]},
        ),
    ],
)
def test_reused_buffers_chains_and_named_targets_give_the_digest_of_arrays(make, keys):
    assert run(make(), keys).digest == run((X, Y)).digest


def taking(forward):
    torch.manual_seed(0)
    return type("Net", (nn.Linear,), {"forward": forward})(40, 3)


LINEAR = nn.Linear.forward
NESTED = {
    "by keyword": (
        lambda a, b, y: {"text": {"first": a}, "second": b, "labels": y},
        lambda self, text, second: LINEAR(self, text["first"] * second),
    ),
    "one inner dict": (
        lambda a, b, y: {"inputs": {"first": a, "second": b}, "labels": y},
        lambda self, first, second: LINEAR(self, first * second),
    ),
    "one dict": (
        lambda a, b, y: {"a": a, "b": b, "label": y},
        lambda self, batch: LINEAR(self, batch["a"] * batch["b"]),
    ),
    "one dict of one": (lambda a, b, y: ({"a": a * b}, y), lambda self, batch: LINEAR(self, batch["a"])),
    "one tuple": (lambda a, b, y: ((a, b), y), lambda self, pair: LINEAR(self, pair[0] * pair[1])),
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_records_reach_forward_as_it_takes_them(name):
    record, forward = NESTED[name]
    data = Listed(map(record, X[:, 0], X[:, 1], Y))
    found, expected = run(data, model=taking(forward)), run((X[:, 0] * X[:, 1], Y), model=taking(LINEAR))
    torch.testing.assert_close(found.model.weight, expected.model.weight)
    assert found.predict(data).tolist() == expected.predict(X[:, 0] * X[:, 1]).tolist()


def test_a_dict_that_forward_does_not_get_and_a_target_that_is_not_there_get_advice():
    data = Listed({"a": x, "labels": y} for x, y in zip(X[:, 0], Y, strict=True))
    with pytest.raises(InputError, match=r"takes a dict.*return \(\{"):
        run(data, model=taking(NESTED["one dict of one"][1]))
    nested = Listed({"in": {"a": x, "b": x}, "labels": y} for x, y in zip(X[:, 0], Y, strict=True))
    with pytest.raises(InputError, match="asks for the key 'in'"):
        run(nested, model=taking(lambda self, batch: LINEAR(self, batch["in"]["a"])))
    with pytest.raises(InputError, match=r"no column 'label'\. Did you mean 'labels'"):
        run(data, TARGET)


def padded(records):
    return nn.utils.rnn.pad_sequence([x for x, _ in records], batch_first=True), torch.tensor([y for _, y in records])


def ragged():
    return pairs([x[: 1 + row % 4] for row, x in enumerate(X)])


def test_a_collate_fn_may_pad_but_never_mixes_records():
    found = run(DataLoader(ragged(), 8, collate_fn=padded))
    assert found.digest == run(padded(ragged().records)).digest
    assert any("no epsilon covers that length" in each for each in found.warnings)

    def scaled_by_the_largest(records):
        x, y = padded(records)
        return x / x.abs().max(), y

    alone = X / X.abs().amax((1, 2), keepdim=True)
    assert run(DataLoader(pairs(), 8, collate_fn=scaled_by_the_largest)).digest == run((alone, Y)).digest
    with pytest.raises(InputError, match="does more than pad"):
        run(DataLoader(ragged(), 8, collate_fn=scaled_by_the_largest))


def failing():
    yield X[0], 0
    raise OSError("the disk is gone")


class Huge(Listed):
    def __len__(self):
        return 10**9


@pytest.mark.parametrize(
    ("make", "keys", "message"),
    [
        (ragged, {}, r"x has shape \[2, 40\] in record 1, and \[1, 40\] in the first"),
        (lambda: pairs([*X[:89], X[0, :1]]), {}, r"shape \[1, 40\] in record 89"),
        (lambda: [(X, Y), (X[:, :2], Y)], {}, r"data\[1\]: a record's x has shape \[2, 40\]"),
        (lambda: list(zip(X, Y, strict=True)), {}, "Each entry of a list is one client"),
        (lambda: [(X, Y), Listed([])], {}, r"data\[1\] holds no records"),
        (lambda: [(X, Y), (X, Y)], {"data.partition": "iid"}, "has no effect"),
        (lambda: (X, Y), {"data.partition": "list"}, "an entry for each client"),
        (lambda: [(X, Y), pd.DataFrame({"label": Y})], TARGET, "both tables and arrays"),
        (lambda: Streamed(lambda: itertools.repeat((X[0, 0, :2], 0))), {}, "seems endless"),
        (
            lambda: Streamed(lambda: itertools.repeat((X[0], 0))),
            {"training.memory_gb": 1e-4},
            "may be endless.*memory_gb",
        ),
        (lambda: Huge([(X[0], 0)]), {}, "Reading data would need.*memory_gb"),
        (lambda: TensorDataset(X, Y), {"training.memory_gb": 1e-5}, "memory_gb"),
        (lambda: TensorDataset(X, X, Y), {}, "3 parts"),
        (lambda: TensorDataset(X), {}, "no targets"),
        (lambda: pairs(["text"] * 90), {}, "'x' does not hold numbers"),
        (lambda: Streamed(failing), {}, "data cannot be read: OSError: the disk is gone"),
        (lambda: hugging_face(pixels=X, label=Y), {}, "data.target is required"),
        (lambda: hugging_face(pixels=X, labels=Y), TARGET, "no column 'label'. Did you mean 'labels'"),
        (lambda: hugging_face(pixels=X, label=Y, note=["a"] * 90), TARGET, "'note' does not hold numbers.*data.ignore"),
    ],
)
def test_data_that_cannot_be_used_gets_a_message(make, keys, message, monkeypatch):
    monkeypatch.setattr(reading, "MOST_UNCOUNTED_RECORDS", 5000)
    with pytest.raises(InputError, match=message):
        run(make(), keys)


def test_tokens_of_unequal_length_in_a_hugging_face_dataset_get_a_message():
    import datasets

    data = datasets.Dataset.from_dict({"input_ids": [[1, 2], [1, 2], [3]], "label": [0, 1, 0]})
    with pytest.raises(InputError, match=r"input_ids has shape \[1\] in record 2.*pad"):
        run(data, TARGET)


@pytest.mark.parametrize("options", [{"batch_size": None}, {"collate_fn": lambda items: items[0]}])
def test_a_loader_of_many_rows_is_not_taken_for_endless_if_its_dataset_has_a_length(options, monkeypatch):
    monkeypatch.setattr(reading, "MOST_UNCOUNTED_RECORDS", 5000)
    loader = DataLoader(TensorDataset(torch.rand(3, 2000, 1), torch.rand(3, 2000)), **options)
    assert len(reading.read_dataset(loader, "data", 1).arrays[reading.Y]) == 6000
