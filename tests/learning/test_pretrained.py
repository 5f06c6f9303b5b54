"""Records of several tensors, outputs with logits, frozen parameters, and models of the transformers library."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from support import GAUSSIAN, NO_NOISE, interrupt, recorded, small, tree
from torch import nn
from torch.nn import functional

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.simulation.preparation import prepare_learning
from ddpsa_actors.threats import audit, probe

CLASSES = {"data.task": "classification"}
ONE_ROUND = (
    NO_NOISE | CLASSES | {"training.rounds": 1, "data.split": [1, 0, 0], "federation.clients": 1, "clipping.norm": "l2"}
)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(300, 8).requires_grad_(False), nn.Linear(9, 2)

    def forward(self, tokens, mask, age):
        mean = (self.words(tokens) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return SimpleNamespace(logits=self.head(torch.cat([mean, age[:, None]], 1)))


def texts(count=60, length=6):
    mask = torch.arange(length) < torch.randint(2, length + 1, (count, 1))
    return {"tokens": torch.randint(1, 300, (count, length)) * mask, "mask": mask, "age": torch.randn(count)}


def clipped_by_a_loop(model, x, y):
    total, parameters = 0, [each for each in model.parameters() if each.requires_grad]
    for row in range(len(y)):
        logits = model(**{name: each[row : row + 1] for name, each in x.items()}).logits
        loss = functional.cross_entropy(logits.flatten(0, -2), y[row : row + 1].flatten())
        gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, parameters, materialize_grads=True)])
        total = total + gradient / max(1, float(gradient.norm()))
    return total.numpy()


def assert_equals_a_loop(model, x, y, given=None):
    run = recorded(ONE_ROUND, model=model, data=(x if given is None else given, y))
    expected = clipped_by_a_loop(model, x, y)
    np.testing.assert_allclose(run.updates["client-0", 1].exact, expected, atol=2e-4 * np.abs(expected).max())


def test_a_dict_goes_by_keyword_a_tuple_by_position_and_an_npz_by_its_names():
    model, x = Reader(), texts()
    y = (x["age"] > 0).long()
    assert_equals_a_loop(model, x, y)
    assert_equals_a_loop(model, x, y, tuple(x.values()))
    np.savez("t.npz", y=y, **{f"x_{name}": each for name, each in x.items()})
    from_file = ddpsa_actors.run(small(CLASSES | {"data.source": "npz", "data.path": "t.npz"}), model=model)
    assert from_file.digest == ddpsa_actors.run(small(CLASSES), model=model, data=(x, y)).digest
    assert from_file.predict("t.npz").tolist() == from_file.model(**x).logits.argmax(1).tolist()


def test_a_tuple_of_rows_is_still_one_array():
    x, y = torch.randn(20, 2), torch.randn(20)
    assert len({ddpsa_actors.run(small(), data=(each, y)).digest for each in (x, tuple(x))}) == 1


def test_a_loss_gets_the_logits_unless_it_takes_the_whole_output():
    model, x = Reader(), texts()
    losses = None, nn.CrossEntropyLoss(), lambda outputs, y: functional.cross_entropy(outputs.logits, y)
    model.register_forward_hook(lambda module, inputs, outputs: namedtuple("Output", "logits")(outputs.logits))
    found = [ddpsa_actors.run(small(CLASSES), model=model, loss=loss, data=(x, x["age"] > 0)).test for loss in losses]
    assert [(each.loss, each.auc) for each in found] == [pytest.approx((found[0].loss, found[0].auc))] * 3


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (lambda x: x | {"age": x["age"][:5]}, {}, "one row for each record"),
        (lambda x: x | {"age": x["age"] / 0 * 0}, {}, r"x\['age'\]\[0\] is nan"),
        (lambda x: {}, {}, "one or more tensors"),
        (lambda x: x, {"data.scale": "standard"}, "taken as they are"),
    ],
)
def test_bad_records_are_refused(change, keys, message):
    with pytest.raises(InputError, match=message):
        ddpsa_actors.run(small(CLASSES | keys), model=Reader(), data=(change(texts()), torch.arange(60) % 2))
    with pytest.raises(InputError, match="A built-in model takes one tensor"):
        ddpsa_actors.run(small(CLASSES), data=(texts(), torch.arange(60) % 2))


def test_probes_and_audits_take_them():
    own = {"model": Reader(), "data": (texts(200), torch.arange(200) % 2)}
    keys = NO_NOISE | {"sharing.scheme": "none", "probe.attacks": ["membership", "attribute"], "probe.trials": 20}
    (verdict,) = probe(small(CLASSES | keys), **own).coalitions
    assert (verdict.learns, set(verdict.attacks)) == ("updates", {"membership", "attribute"})
    assert not audit(small(CLASSES | GAUSSIAN), 200, **own).summary["violated"]


def test_frozen_parameters_exist_once_and_can_stay_out_of_every_file():
    model, x = Reader(), texts()
    own = {"model": model, "data": (x, x["age"] > 0)}
    interrupt(small(CLASSES | {"model.save": "trainable"}), 2, **own)
    result = ddpsa_actors.resume("run", **own)
    assert result.model.words.weight.data_ptr() == model.words.weight.data_ptr()
    assert result.model.head.weight.data_ptr() != model.head.weight.data_ptr()
    assert set(safetensors.torch.load_file("run/model.safetensors")) == {"head.weight", "head.bias"}
    frozen = model.words.weight[7].numpy().tobytes()
    assert not any(frozen in content for content in tree("run").values())
    assert ddpsa_actors.load_predictor("run", model=model).predict(x).tolist() == result.predict(x).tolist()
    with pytest.raises(InputError, match="frozen ones are not those"):
        ddpsa_actors.load_predictor("run", model=Reader())


def test_loading_a_whole_saved_model_leaves_the_callers_alone():
    x, other = texts(), Reader()
    result, before = (
        ddpsa_actors.run(small(CLASSES), model=Reader(), data=(x, x["age"] > 0), out="run"),
        other.words.weight.clone(),
    )
    np.testing.assert_array_equal(
        ddpsa_actors.load_predictor("run", model=other).predict_proba(x), result.predict_proba(x)
    )
    assert torch.equal(other.words.weight, before)


@pytest.mark.parametrize("kind", ["bert", "gpt2", "gpt2 with lora"])
def test_transformers_go_in_unwrapped_and_use_per_sample_rules(kind):
    import peft
    import transformers

    x = texts(12)
    x = {"input_ids": x["tokens"], "attention_mask": x["mask"].long()}
    sizes = {
        "vocab_size": 300,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 8,
    }
    if kind == "bert":
        model, y = (
            transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, intermediate_size=64)),
            torch.arange(12) % 2,
        )
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        y = x["input_ids"].roll(-1, 1).masked_fill(x["attention_mask"] == 0, -100)
    if "lora" in kind:
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
        )
    assert_equals_a_loop(model.eval(), x, y)
    for is_training in (False, True):
        learning = prepare_learning(small(ONE_ROUND), Supplied(model.train(is_training), data=(x, y)))
        assert set(learning.learner.engine.strategy.others) == ({"transformer.wte.weight"} if kind == "gpt2" else set())
    assert ddpsa_actors.run(small(CLASSES), model=model, data=(x, y)).rounds.completed == 3


def test_batch_norm_is_replaced_in_one_call():
    shared = nn.BatchNorm2d(12)
    nn.init.normal_(shared.weight)
    model = nn.Sequential(
        nn.Conv2d(1, 12, 3), shared, nn.Sequential(shared), nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 1)
    )
    data = torch.randn(30, 1, 3, 3), torch.randn(30)
    with pytest.raises(InputError, match="replace_batch_norm"):
        ddpsa_actors.run(small(), model=model, data=data)
    replaced = ddpsa_actors.replace_batch_norm(model)
    assert (model[1], replaced[1]) == (shared, replaced[2][0])
    assert torch.equal(replaced[1].weight, shared.weight)
    assert replaced(data[0]).std() > 0.01, "groups of one value would give every record the same output"
    assert ddpsa_actors.run(small(), model=replaced, data=data).rounds.completed == 3


def test_a_cnn_finds_the_channels_first_or_last():
    x, y = torch.rand(30, 3, 28, 28), torch.arange(30) % 2
    keys = CLASSES | {"model.kind": "cnn"}
    first, last = (ddpsa_actors.run(small(keys), data=(each, y)) for each in (x, x.movedim(1, -1)))
    assert last.test.loss == pytest.approx(first.test.loss, rel=1e-4)
