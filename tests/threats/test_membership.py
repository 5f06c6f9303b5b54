"""Membership inference succeeds on a model that memorised, stays within epsilon, and fails on an untrained one."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve
from support import GAUSSIAN, UNPROTECTED, interrupt, small, tree, write
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, run
from ddpsa_actors.studies import report
from ddpsa_actors.threats import attack
from ddpsa_actors.threats.membership import references
from ddpsa_actors.threats.membership.scores import rates_of

LEARNS = {"data.task": "classification", "data.split": [0.5, 0, 0.5], "model.kind": "mlp", "model.hidden": [64]}
LEARNS |= {"training.rounds": 200, "training.learning_rate": 0.01, "sharing.scheme": "none"}
MEMORISES = LEARNS | UNPROTECTED | {"training.rounds": 40}
AT_ONE = GAUSSIAN | {"privacy.epsilon_total": 1.0}
del AT_ONE["privacy.noise_multiplier"]


def random_labels(count=400):
    generator = np.random.default_rng(0)
    return generator.normal(size=(count, 30)).astype(np.float32), generator.integers(3, size=count)


@pytest.mark.long
def test_on_fashion_mnist(fashion_mnist):
    def read(name, skipped):
        return np.frombuffer(
            gzip.decompress(Path(fashion_mnist, f"train-{name}-ubyte.gz").read_bytes()), np.uint8, offset=skipped
        )

    data = read("images-idx3", 16).reshape(-1, 784)[:2000] / np.float32(255), read("labels-idx1", 8)[:2000].astype(int)
    found = {}
    for name, keys in {
        "plain": UNPROTECTED,
        "private": AT_ONE,
        "untrained": UNPROTECTED | {"training.rounds": 1, "training.learning_rate": 1e-12},
    }.items():
        run(small(LEARNS | keys), data=data, out=name)
        found[name] = attack(name, 8, data=data)
    plain, private = found["plain"], found["private"]
    assert plain.reference["auc"] >= 0.68 > plain.loss["auc"] > 0.54
    assert plain.reference["tpr_at_1_percent"] >= 0.08
    assert private.reference["tpr_at_1_percent"] <= private.summary["allowed"]["tpr_at_1_percent"]
    assert private.summary["warnings"] == []
    for rates in (found["untrained"].loss, found["untrained"].reference):
        assert rates["auc"] == pytest.approx(0.5, abs=0.04)


def test_it_finds_what_a_model_memorised_and_not_what_noise_hides():
    data = random_labels()
    run(small(MEMORISES), data=data, out="plain")
    run(small(LEARNS | AT_ONE | {"training.rounds": 40}), data=data, out="private")
    plain, private = (attack(name, 4, data=data) for name in ("plain", "private"))
    assert min(plain.loss["auc"], plain.reference["auc"]) > 0.85
    assert (plain.summary["allowed"], len(plain.member_scores)) == (None, 200)
    assert private.reference["auc_interval"][0] < 0.5 < private.reference["auc_interval"][1]
    assert private.summary["allowed"]["tpr_at_1_percent"] == pytest.approx(0.01 * np.e, rel=0.01)


def test_the_most_exposed_row_is_the_one_that_stands_out():
    generator = np.random.default_rng(0)
    x = np.pad(generator.normal(size=(300, 3)), ((0, 0), (0, 1)))
    keys = small(UNPROTECTED | {"training.rounds": 150, "training.learning_rate": 0.1, "data.split": [0.5, 0, 0.5]})
    run(keys, data=(x, x[:, 0]), out="first")
    odd = int(attack("first", data=(x, x[:, 0])).member_rows[7])
    y = x[:, 0] + generator.normal(size=300) / 10
    x[odd, 3], y[odd] = 5, 8
    run(keys, data=(x, y), out="out")
    assert attack("out", 8, data=(x, y)).summary["most_exposed"][0]["record"] == odd


def test_references_are_kept_and_a_new_run_removes_them(monkeypatch):
    data, trained, real = random_labels(100), [], references.Recipe.losses_of
    monkeypatch.setattr(
        references.Recipe, "losses_of", lambda self, number: trained.append(number) or real(self, number)
    )
    run(small(MEMORISES), data=data, out="out")
    first = attack("out", 2, data=data).summary
    assert attack("out", 2, data=data).summary == first
    attack("out", 3, data=data)
    assert trained == [0, 1, 2]
    assert first["loss"]["tpr_at_1_percent"] is None
    assert "What the model gives away" in report("out").read_text("utf-8")
    run(small(MEMORISES | {"seed": 1}), data=data, out="out", overwrite=True)
    assert not [name for name in tree("out") if name.startswith(("references", "attack"))]


@pytest.mark.long
def test_workers_train_the_same_references():
    data, model = random_labels(100), nn.Linear(30, 3)
    run(small(LEARNS | {"training.rounds": 5}), data=data, model=model, out="here")
    shutil.copytree("here", "there")
    assert (
        attack("there", 2, data=data, model=model, workers=1).summary
        == attack("here", 2, data=data, model=model).summary
    )


def test_it_takes_a_users_model_and_loss_gives_sites_and_warns_of_a_separate_test_set():
    x, y = random_labels(300)
    own = {
        "model": nn.Linear(30, 3),
        "loss": nn.MultiMarginLoss(),
        "data": [(x[:100], y[:100]), (x[100:200], y[100:200])],
    }
    own["test_data"] = [(x[200:290] + 1, y[200:290]), (x[290:], y[290:])]
    keys = GAUSSIAN | {"data.task": "classification", "data.split": [0.8, 0, 0.2], "privacy.unit": "client"}
    result = run(small(keys), out="out", **own)
    found = attack("out", 2, **own).summary
    sites = [
        (each["members"], each["non_members"], each["non_members_are_its_own"]) for each in found["by_client"].values()
    ]
    assert sites == [(100, 90, True), (100, 100, False)]
    assert "separate test" in found["warnings"][0]
    assert (found["allowed"]["epsilon"], found["allowed"]["swapped_client"]) == (2 * result.privacy.epsilon, True)
    with pytest.raises(InputError, match=r"Attack this run as it was started: .*model=\.\.\."):
        attack("out")


def test_rates_agree_with_scikit_learn_and_their_intervals_cover():
    def draw(seed):
        generator = np.random.default_rng(seed)
        return generator.normal(1, 1, 400), generator.normal(0, 1, 600)

    members, others = (each.round(1) for each in draw(0))
    found, truth = rates_of(members, others), ([1] * 400 + [0] * 600, np.concatenate([members, others]))
    false, true, _ = roc_curve(*truth, drop_intermediate=False)
    assert (found["auc"], found["tpr_at_1_percent"]) == pytest.approx(
        (roc_auc_score(*truth), true[false <= 0.01].max())
    )
    assert found["tpr_at_0_1_percent"] is None
    many = [rates_of(*draw(seed), has_curve=False) for seed in range(300)]
    for name, real in (("auc", 0.76025), ("tpr_at_1_percent", 0.09236)):
        assert np.mean([each[f"{name}_interval"][0] <= real <= each[f"{name}_interval"][1] for each in many]) > 0.92


def test_the_command_prints_its_caveats_and_says_what_is_wrong(ddpsa):
    write("t.csv", table := "x,y\n" + "".join(f"{n / 300},{n % 7}\n" for n in range(300)))
    keys = {"data.source": "csv", "data.path": "t.csv", "data.target": "y"}
    run(small(keys), out="out")
    assert set(ddpsa("attack", "out", "--references=2", "--json").json) >= {"loss", "reference"}
    printed = ddpsa("attack", "out").out
    assert ("no proof of privacy" in printed, "rows are private" in printed) == (True, True)
    interrupt(small(), 1)
    run(small({"data.split": [1, 0, 0]}), out="all")
    write("t.csv", table + "1,1\n")
    for arguments, message in (
        (["out"], "input data has changed"),
        (["run"], "is not finished"),
        (["all"], "0 held-out ones"),
        (["nowhere"], "is not the folder of a run"),
        (["all", "--references=1"], "from 2 to"),
    ):
        refused = ddpsa("attack", *arguments)
        assert (refused.code, message in refused.err) == (2, True)


SCORES = {
    "normal": (lambda draw, shift, count: draw.normal(shift, 1, count), lambda shift: norm.cdf(shift / 2**0.5)),
    "a few stand out": (
        lambda draw, shift, count: draw.normal(size=count) + 100 * (draw.random(count) < shift / 3),
        lambda shift: 0.5 + shift / 6,
    ),
}


@pytest.mark.parametrize("records", [20, 200, 2000])
@pytest.mark.parametrize("shift", [0, 1, 2.9])
@pytest.mark.parametrize("shape", SCORES)
def test_the_intervals_cover_at_any_size(shape, shift, records):
    """A shift of 2.9 gives an AUC of 0.98."""
    (members_of, auc_of), draw = SCORES[shape], np.random.default_rng(records)
    found = [rates_of(members_of(draw, shift, records), draw.normal(size=records), False) for _ in range(400)]
    rate = norm.sf(norm.isf(0.1) - shift) if shape == "normal" else 0.1 + 0.9 * shift / 3
    for name, true in (("auc", auc_of(shift)), ("tpr_at_10_percent", rate)):
        low, high = np.array([each[f"{name}_interval"] for each in found]).T
        assert np.mean((low <= true) & (true <= high)) >= 0.93
        assert name != "auc" or np.mean(high - low) < 1.7 / records**0.5


@pytest.mark.parametrize("loss", [None, torch.nn.CrossEntropyLoss()])
def test_losses_that_round_to_zero_are_told_apart_by_their_margins(loss):
    """Each member has a weight of its own. Half of the others are right by luck, and less sure."""
    draw, model = np.random.default_rng(0), torch.nn.Linear(400, 2, bias=False)
    labels, others = draw.integers(2, size=400), draw.normal(size=(400, 400)).astype(np.float32) / 80
    model.weight.data = 400 * torch.tensor(np.eye(2)[labels].T, dtype=torch.float32)
    own = {"model": model, "loss": loss, "data": (np.eye(400, dtype=np.float32), labels), "test_data": (others, labels)}
    ddpsa_actors.run(small(UNPROTECTED | {"data.task": "classification", "data.split": [1, 0, 0]}), out="run", **own)
    assert attack("run", **own).loss["tpr_at_10_percent"] > 0.95
