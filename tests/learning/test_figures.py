"""Each figure against one worked out here from the returned model, with no metrics library."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SMALL, UNPROTECTED, one_record_loop, recorded, small
from torch import nn
from torch.nn import functional

import ddpsa_actors
from ddpsa_actors import InputError

F = functional
LEARNING = UNPROTECTED | {"training.learning_rate": 0.1, "sharing.scheme": "none", "data.split": [1, 0, 0]}
CLASSES = LEARNING | {"data.task": "classification"}


def auc(is_positive, scores):
    pairs = scores[is_positive][:, None] - scores[~is_positive]
    return float(((pairs > 0) + 0.5 * (pairs == 0)).double().mean())


def expected_figures(probabilities, truth):
    """[labels, classes] and [labels]."""
    probabilities, truth = probabilities[truth >= 0], truth[truth >= 0]
    predicted, present, is_binary = probabilities.argmax(1), truth.unique().tolist(), probabilities.shape[1] == 2

    def f1(label):
        return float(
            2 * ((predicted == label) & (truth == label)).sum() / ((predicted == label).sum() + (truth == label).sum())
        )

    return {
        "accuracy": float((predicted == truth).double().mean()),
        "auc": np.mean([auc(truth == label, probabilities[:, label]) for label in ([1] if is_binary else present)]),
        "f1": np.mean([f1(label) for label in ([1] if is_binary else {*present, *predicted.tolist()})]),
        "balanced_accuracy": np.mean(
            [float((predicted[truth == label] == label).double().mean()) for label in present]
        ),
    }


class Head(nn.Linear):
    def __init__(self, width, finish):
        super().__init__(4, width, dtype=torch.float64)
        self.finish = finish

    def forward(self, x):
        return self.finish(super().forward(x))


class Form(NamedTuple):
    loss: object
    finish: object = lambda logits: logits
    labels: object = lambda truth: truth
    positions: tuple = ()
    classes: int = 3
    """1 for a single logit."""
    ignored: int | None = None
    has_auc: bool = True


def one_hot(truth):
    return F.one_hot(truth, 3)


def on_axis_1(logits):
    return logits.movedim(-1, 1)


def by_hand(outputs, targets):
    return outputs.logsumexp(1) - (outputs * one_hot(targets)).sum(1)


log_softmax = partial(torch.log_softmax, dim=-1)
FORMS = {
    "usual": Form(None),
    "usual, two classes": Form(None, classes=2),
    "usual, sequences": Form(None, positions=(5,), ignored=-100),
    "usual, pixels": Form(None, on_axis_1, positions=(2, 3)),
    "cross-entropy": Form(nn.CrossEntropyLoss(label_smoothing=0.1)),
    "as a function": Form(F.cross_entropy, ignored=-100),
    "one-hot": Form(nn.CrossEntropyLoss(), labels=one_hot),
    "smoothed": Form(nn.CrossEntropyLoss(), labels=lambda truth: 0.7 * one_hot(truth).double() + 0.1),
    "one-hot in the loss": Form(lambda outputs, targets: F.cross_entropy(outputs, F.one_hot(targets, 3).double())),
    "pixels": Form(nn.CrossEntropyLoss(ignore_index=255), on_axis_1, positions=(3, 3), ignored=255),
    "ignoring -1": Form(nn.CrossEntropyLoss(ignore_index=-1), on_axis_1, positions=(4,), ignored=-1),
    "transposed in the loss": Form(lambda outputs, targets: F.cross_entropy(outputs.mT, targets), positions=(3,)),
    "likelihood": Form(nn.NLLLoss(torch.tensor([1.0, 2, 3]).double()), log_softmax),
    "of probabilities": Form(
        lambda outputs, targets: F.nll_loss(outputs.log(), targets), partial(torch.softmax, dim=1)
    ),
    "divergence": Form(nn.KLDivLoss(reduction="batchmean"), log_softmax, one_hot),
    "margins": Form(nn.MultiMarginLoss(), has_auc=False),
    "squares": Form(nn.MSELoss(), labels=one_hot, has_auc=False),
    "by hand": Form(by_hand, has_auc=False),
    "sigmoid": Form(nn.BCELoss(), torch.sigmoid, classes=1),
    "logit": Form(nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)), classes=1),
    "flags": Form(nn.MultiLabelSoftMarginLoss(), lambda logits: logits[..., 0], classes=1, positions=(3,)),
    "signs": Form(nn.SoftMarginLoss(), labels=lambda truth: 2 * truth - 1, classes=1),
    "distance": Form(nn.L1Loss(), torch.sigmoid, classes=1),
    "sigmoid by hand": Form(lambda p, t: -(t * p.log() + (1 - t) * (1 - p).log()), torch.sigmoid, classes=1),
    "logit by hand": Form(lambda logits, t: F.softplus(logits) - t * logits, classes=1),
}


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=2)
@given(st.integers(0, 1000))
def test_a_classifiers_figures_and_predictions_are_those_of_the_returned_model(name, seed):
    form = FORMS[name]
    torch.manual_seed(seed)
    x = torch.randn(120, *form.positions, 4, dtype=torch.float64)
    truth = (x + torch.randn_like(x))[..., : max(2, form.classes)].argmax(-1)
    y = form.labels(truth)
    if form.ignored is not None:
        truth = truth.masked_fill(torch.rand(truth.shape) < 0.4, -1)
        y = y.masked_fill(truth < 0, form.ignored)
    own = {"loss": form.loss} if form.loss else {}
    data = {"data": (x[:60], y[:60]), "test_data": (x[60:], y[60:])}
    result = ddpsa_actors.run(
        small(CLASSES | {"training.rounds": 8}), model=Head(form.classes, form.finish), **data, **own
    )

    logits = F.linear(x[60:], result.model.weight, result.model.bias).detach()
    probabilities = (torch.cat([0 * logits, logits], -1) if form.classes == 1 else logits).softmax(-1)
    expected = expected_figures(probabilities.flatten(0, -2), truth[60:].flatten())
    if not form.has_auc:
        expected["auc"] = None
        assert "probabilities" in result.summary["undefined"]["test.auc"]
    assert {name: getattr(result.test, name) for name in expected} == pytest.approx(expected)
    assert result.test.loss is not None
    answers = probabilities.argmax(-1)
    assert result.predict(x[60:]).tolist() == (2 * answers - 1 if name == "signs" else answers).tolist()


@pytest.mark.parametrize(
    ("loss", "to_values"),
    [
        (None, lambda outputs: outputs),
        (nn.HuberLoss(), lambda outputs: outputs),
        (nn.PoissonNLLLoss(), torch.exp),
        (lambda outputs, targets: F.mse_loss(outputs.exp(), targets), torch.exp),
        (
            lambda outputs, targets: torch.maximum(0.8 * (targets - outputs), 0.2 * (outputs - targets)),
            lambda each: each,
        ),
    ],
)
def test_a_regressions_figures_are_those_of_the_returned_model(loss, to_values):
    from sklearn.metrics import mean_absolute_error, r2_score

    x = torch.randn(80, 4, dtype=torch.float64)
    y = x[:, :2].exp()
    result = ddpsa_actors.run(
        small(LEARNING), model=Head(2, torch.clone), loss=loss, data=(x, y), test_data=(x[:30], y[:30])
    )
    values = to_values(result.model(x[:30])).detach()
    assert result.test.mae == pytest.approx(mean_absolute_error(y[:30], values))
    assert result.test.r2 == pytest.approx(r2_score(y[:30].numpy(), values.numpy(), multioutput="variance_weighted"))
    np.testing.assert_allclose(result.predict(x[:30]), values)


@pytest.mark.parametrize(
    ("keys", "width", "loss"),
    [
        (CLASSES, 1, nn.HingeEmbeddingLoss()),
        (CLASSES, 1, lambda outputs, targets: F.binary_cross_entropy_with_logits(outputs, 1 - targets)),
        (CLASSES, 2, lambda outputs, targets: (outputs * F.one_hot(targets, 2)).sum(1)),
        (LEARNING, 1, lambda outputs, targets: outputs.exp() - targets * outputs),
        (LEARNING, 1, lambda outputs, targets: F.mse_loss(outputs, targets.log1p())),
        (LEARNING, 2, nn.CrossEntropyLoss()),
    ],
)
def test_a_figure_that_cannot_be_known_is_null_with_the_reason(keys, width, loss):
    x = torch.randn(40, 4, dtype=torch.float64)
    data = x, (x[:, 0] > 0).long()
    result = ddpsa_actors.run(small(keys), model=Head(width, torch.clone), loss=loss, data=data, test_data=data)
    figures = result.summary["test"]
    assert [name for name, value in figures.items() if value is not None] == ["loss"]
    assert result.summary["undefined"].keys() == {f"test.{name}" for name in figures if name != "loss"}
    with pytest.raises(InputError, match="no predictions"):
        result.predict(x)


def test_a_language_models_shift_is_read_as_its_loss_makes_it():
    tokens = (torch.arange(6) + torch.randint(5, (40, 1))) % 5

    def next_token(outputs, targets):
        return F.cross_entropy(outputs[:, :-1].flatten(0, 1), targets[:, 1:].flatten())

    def by_hand(outputs, targets):
        return -outputs[:, :-1].log_softmax(-1).gather(2, targets[:, 1:, None]).mean()

    scenario, data = small(CLASSES | {"training.rounds": 40}), {"data": (tokens, tokens), "test_data": (tokens, tokens)}
    assert ddpsa_actors.run(scenario, model=nn.Embedding(5, 5), loss=next_token, **data).test.accuracy == 1
    assert ddpsa_actors.run(scenario, model=nn.Embedding(5, 5), loss=by_hand, **data).test.accuracy is None


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_ignored_labels_dilute_neither_the_loss_nor_the_step(loss):
    x, y = torch.randn(6, 8, 4, dtype=torch.float64), torch.randint(3, (6, 8))
    y[:, 2:], y[0], y[1, 1] = -100, -100, -100
    model = Head(3, on_axis_1)
    keys = CLASSES | {"training.rounds": 1, "federation.clients": 1}
    recording = recorded(keys, model=model, loss=loss, data=(x, y), test_data=(x, y))
    expected = sum(map(np.concatenate, one_record_loop(model, F.cross_entropy, x[1:], y[1:])))
    np.testing.assert_allclose(recording.updates["client-0", 1].exact, expected, atol=1e-12)
    losses = [F.cross_entropy(recording.result.model(x[[row]]), y[[row]]).item() for row in range(1, 6)]
    assert recording.result.test.loss == pytest.approx(np.mean(losses))


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_class_weights_scale_each_records_gradient(loss):
    x, y, model = torch.randn(9, 4, dtype=torch.float64), torch.arange(9) % 2, Head(2, torch.clone)
    keys = CLASSES | {"training.rounds": 1, "federation.clients": 1, "data.class_weights": {"yes": 5}}
    data = x, np.array(["no", "yes"])[y]
    gradients = np.array(list(map(np.concatenate, one_record_loop(model, F.cross_entropy, x, y))))
    found = recorded(keys, model=model, loss=loss, data=data).updates["client-0", 1].exact
    np.testing.assert_allclose(found, (0.2 + 0.8 * y.numpy()) @ gradients)
    with pytest.raises(InputError, match="'maybe' is not one of the classes"):
        recorded(keys | {"data.class_weights": {"maybe": 5}}, data=data)


def sites():
    x = torch.randn(300, 4)
    site = np.array(["east", "north", "west"])[np.arange(300) % 3]
    return x, torch.where(torch.tensor(site == "north"), 1, (x[:, 0] + torch.randn(300) > 0).long()), site


def test_each_site_gets_the_figures_of_its_own_test_records():
    x, y, site = sites()
    keys = CLASSES | {"data.partition": "column", "expect": {"by_client.client-0.auc": {"min": 2}}}
    result = ddpsa_actors.run(small(keys), data=(x, y, site), test_data=(x[:90], y[:90], site[:90]))
    west = result.by_client["client-2"]
    expected = expected_figures(result.model(x[2:90:3]).detach().softmax(1), y[2:90:3])
    assert west == pytest.approx(west | expected | {"site": "west", "records": 30})
    assert result.summary["undefined"]["by_client.client-1.auc"] == "all its labels are of one class"
    assert result.failures[0].startswith("by_client.client-0.auc is 0.")
    unowned = ddpsa_actors.run(small(keys), data=(x, y, site), test_data=(x, y)).summary
    assert (unowned["by_client"], "by_client" in unowned["undefined"]) == (None, True)


def errors(outputs, targets):
    return (outputs.argmax(1) != targets).sum()


errors.higher_is_better = False


@pytest.mark.parametrize(("metric", "target"), [("auc", 0.75), ("errors", 90)])
def test_any_figure_can_stop_a_run_and_only_those_asked_for_are_read_each_round(metric, target):
    x, y, _ = sites()
    keys = CLASSES | {"training.rounds": 200, "training.learning_rate": 0.02}
    overrides = keys | {"stopping": {"metric": metric, "target": target}}
    metrics = {"errors": errors, "broken": lambda outputs, targets: 1 / 0}
    result = ddpsa_actors.run(SMALL, overrides=overrides, data=(x, y), validation_data=(x, y), metrics=metrics)
    read = [record["validation"] for record in result.history]
    assert read[0].keys() == {"loss", "accuracy", metric, *metrics}
    is_reached = [each["auc"] >= target if metric == "auc" else each["errors"] <= target for each in read]
    assert len(read) > 1
    assert is_reached == [False] * (len(read) - 1) + [True]
    assert result.validation.errors == errors(result.model(x), y)
    assert "ZeroDivisionError" in result.summary["undefined"]["validation.broken"]


def test_a_figure_that_does_not_exist_is_refused_before_the_run():
    with pytest.raises(InputError, match="Did you mean 'mae'"):
        ddpsa_actors.run(small({"stopping": {"metric": "mea", "patience": 2}}))
    with pytest.raises(InputError, match="'auc' cannot be a metric's name"):
        ddpsa_actors.run(small(), metrics={"auc": errors})
