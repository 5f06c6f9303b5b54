"""A zoo of ordinary models. Each equals a loop over single records."""

import copy
import warnings

import numpy as np
import pytest
import torch
from support import DEVICE, GAUSSIAN, recorded
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import ddpsa_actors
from ddpsa_actors import InputError

RECORDS, BOUND = 9, 1e-3
PRIVATE = GAUSSIAN | {
    "training.rounds": 2,
    "training.device": DEVICE,
    "data.split": [1, 0, 0],
    "data.partition": "column",
    "clipping.bound": BOUND,
    "observe.clients": ["client-0"],
}


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def wavy(outputs, targets):
    return torch.sin(outputs.flatten(1) + targets.reshape(-1, 1) + torch.arange(outputs[0].numel()).to(outputs)).mean()


def fractions(*shape):
    return lambda: torch.randn(RECORDS, *shape, dtype=torch.float64)


def tokens():
    return torch.randint(3, 20, (RECORDS, 6))


def padded_tokens():
    mask = torch.arange(6) < torch.randint(2, 7, (RECORDS, 1))
    return {"input_ids": tokens() * mask, "attention_mask": mask.long()}


def first_output(layer, x):
    return layer(x)[0]


def stepped(cell, x):
    state = None
    for step in x.unbind(1):
        state = cell(step, state)
    return state[0] if isinstance(state, tuple) else state


def packed(layer, x):
    lengths = (x[..., 0] > 0).sum(1).clamp(min=1)
    return layer(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1][0][0]


def lazy(kind, records, *arguments):
    def build():
        layer = kind(*arguments)
        layer(records().float())
        return layer.eval()

    return build, records


def pruned():
    return prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.3)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).mT


def hooked_weight_norm():
    with warnings.catch_warnings(action="ignore"):  # It is deprecated, and still in many a temporal network.
        return nn.utils.weight_norm(nn.Conv1d(4, 3, 2))


SEQUENCES, SIGNALS, IMAGES, VOLUMES = fractions(5, 4), fractions(4, 6), fractions(4, 5, 5), fractions(4, 3, 3, 3)
BY_AXES = {1: SIGNALS, 2: IMAGES, 3: VOLUMES}
ATTENTION = {"dim_feedforward": 6, "dropout": 0, "batch_first": True}
LAYERS = {
    "Linear": (lambda: nn.Linear(4, 3), SEQUENCES),
    "LazyLinear": lazy(nn.LazyLinear, SEQUENCES, 3),
    "Bilinear": (lambda: Calling(nn.Bilinear(4, 4, 2), lambda layer, x: layer(x, x.tanh())), SEQUENCES),
    "PReLU": (lambda: nn.PReLU(4), SIGNALS),
    "LayerNorm": (lambda: nn.LayerNorm(4), SEQUENCES),
    "RMSNorm": (lambda: nn.RMSNorm(4), SEQUENCES),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGES),
    "SyncBatchNorm": (lambda: nn.SyncBatchNorm(4).eval(), IMAGES),
    "Embedding": (lambda: nn.Embedding(20, 3, padding_idx=4), tokens),
    "Embedding, sparse": (lambda: nn.Embedding(20, 3, sparse=True), tokens),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(20, 3), tokens),
    "EmbeddingBag, max": (lambda: nn.EmbeddingBag(20, 3, mode="max"), tokens),
    "MultiheadAttention": (
        lambda: Calling(nn.MultiheadAttention(4, 2, batch_first=True), lambda layer, x: layer(x, x, x)[0]),
        SEQUENCES,
    ),
    "TransformerEncoderLayer": (lambda: nn.TransformerEncoderLayer(4, 2, **ATTENTION), SEQUENCES),
    "TransformerEncoder": (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, **ATTENTION), 2), SEQUENCES),
    "TransformerDecoderLayer": (
        lambda: Calling(nn.TransformerDecoderLayer(4, 2, **ATTENTION), lambda layer, x: layer(x, x)),
        SEQUENCES,
    ),
    "TransformerDecoder": (
        lambda: Calling(
            nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, **ATTENTION), 1), lambda layer, x: layer(x, x)
        ),
        SEQUENCES,
    ),
    "Transformer": (lambda: Calling(nn.Transformer(4, 2, 1, 1, **ATTENTION), lambda layer, x: layer(x, x)), SEQUENCES),
    "AdaptiveLogSoftmaxWithLoss": (
        lambda: Calling(nn.AdaptiveLogSoftmaxWithLoss(4, 9, [3], 2), lambda layer, x: layer.log_prob(x)),
        fractions(4),
    ),
    "ParameterList": (lambda: Calling(nn.ParameterList([torch.ones(4)]), lambda own, x: x * own[0]), SEQUENCES),
    "ParameterDict": (lambda: Calling(nn.ParameterDict({"a": torch.ones(4)}), lambda own, x: x * own["a"]), SEQUENCES),
    "LSTM, projected": (lambda: Calling(nn.LSTM(4, 5, 2, proj_size=2, batch_first=True), first_output), SEQUENCES),
    "LSTM, packed": (lambda: Calling(nn.LSTM(4, 3), packed), SEQUENCES),
    "LSTM, flattened": (
        lambda: Calling(nn.LSTM(4, 3, batch_first=True), lambda layer, x: layer.flatten_parameters() or layer(x)[0]),
        SEQUENCES,
    ),
}
for axes, records in BY_AXES.items():
    for name in (f"Conv{axes}d", f"ConvTranspose{axes}d"):
        LAYERS[name] = (lambda name=name: getattr(nn, name)(4, 2, 2, groups=2), records)
        LAYERS[f"Lazy{name}"] = lazy(getattr(nn, f"Lazy{name}"), records, 2, 2)
    for name in (f"BatchNorm{axes}d", f"InstanceNorm{axes}d"):
        LAYERS[name] = (lambda name=name: getattr(nn, name)(4, affine=True).eval(), records)
        LAYERS[f"Lazy{name}"] = lazy(getattr(nn, f"Lazy{name}"), records)
for name in ("RNN", "LSTM", "GRU"):
    LAYERS[name] = (lambda name=name: Calling(getattr(nn, name)(4, 3, batch_first=True), first_output), SEQUENCES)
    LAYERS[f"{name}Cell"] = (lambda name=name: Calling(getattr(nn, f"{name}Cell")(4, 3), stepped), SEQUENCES)

PARAMETRISED = {
    "weight_norm": (lambda: parametrizations.weight_norm(nn.Conv1d(4, 3, 2)), SIGNALS),
    "weight_norm by a hook": (hooked_weight_norm, SIGNALS),
    "weight_norm of an LSTM": (
        lambda: Calling(parametrizations.weight_norm(nn.LSTM(4, 3, batch_first=True), "weight_hh_l0"), first_output),
        SEQUENCES,
    ),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(4, 4)), SEQUENCES),
    "orthogonal, by reflections": (lambda: parametrizations.orthogonal(nn.Linear(4, 3)), SEQUENCES),
    "spectral_norm, settled": (lambda: parametrizations.spectral_norm(nn.Linear(4, 3)).eval(), SEQUENCES),
    "spectral_norm by a hook, settled": (lambda: nn.utils.spectral_norm(nn.Linear(4, 3)).eval(), SEQUENCES),
    "a user's own": (lambda: parametrize.register_parametrization(nn.Linear(4, 4), "weight", Symmetric()), SEQUENCES),
    "pruned": (pruned, SEQUENCES),
}


def of_transformers(kind, config, **settings):
    def build():
        import transformers

        model = getattr(transformers, kind)(getattr(transformers, config)(**settings))
        # Dropout draws other masks for a batch than for its records alone.
        return ddpsa_actors.replace_batch_norm(model).eval()

    return build


def pixels():
    return {"pixel_values": fractions(3, 16, 16)()}


def source_and_target():
    return padded_tokens() | {"decoder_input_ids": tokens()}


SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
TEXT, STAGES = SIZES | {"vocab_size": 20, "pad_token_id": 0}, {"hidden_sizes": [8, 16], "depths": [1, 1]}
ARCHITECTURES = {
    "BERT": (of_transformers("BertForSequenceClassification", "BertConfig", **TEXT), padded_tokens),
    "RoBERTa": (of_transformers("RobertaForMaskedLM", "RobertaConfig", **TEXT), padded_tokens),
    "ALBERT": (of_transformers("AlbertForTokenClassification", "AlbertConfig", **TEXT), padded_tokens),
    "GPT-2": (
        of_transformers("GPT2LMHeadModel", "GPT2Config", **TEXT, bos_token_id=1, eos_token_id=2),
        padded_tokens,
    ),
    "Llama": (of_transformers("LlamaForCausalLM", "LlamaConfig", **TEXT), padded_tokens),
    "T5": (
        of_transformers(
            "T5ForConditionalGeneration",
            "T5Config",
            vocab_size=20,
            d_model=8,
            d_kv=4,
            d_ff=8,
            num_layers=1,
            num_heads=2,
        ),
        source_and_target,
    ),
    "DistilBERT": (of_transformers("DistilBertForSequenceClassification", "DistilBertConfig", **TEXT), padded_tokens),
    "ViT": (of_transformers("ViTForImageClassification", "ViTConfig", **SIZES, image_size=16, patch_size=8), pixels),
    "Swin": (
        of_transformers(
            "SwinForImageClassification",
            "SwinConfig",
            **{"image_size": 16, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2},
        ),
        pixels,
    ),
    "ResNet": (of_transformers("ResNetForImageClassification", "ResNetConfig", **STAGES, embedding_size=8), pixels),
    "ConvNeXt": (of_transformers("ConvNextForImageClassification", "ConvNextConfig", **STAGES, num_stages=2), pixels),
}


class Block(nn.Module):
    """This has the habits of torchvision's blocks: activations and sums in place, squeeze-excitation, concatenation."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), nn.BatchNorm2d(8), nn.Hardswish(inplace=True)
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.body(x)
        out = out * self.gate(out)
        out += x
        return torch.cat([self.relu(out), x], 1)


def vision():
    stem = nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2, 1)
    head = nn.ConvTranspose2d(16, 4, 2, 2), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*stem, Block(), *head)


ARCHITECTURES["torchvision's style, GroupNorm"] = (lambda: ddpsa_actors.replace_batch_norm(vision()), IMAGES)
ARCHITECTURES["torchvision's style, fixed BatchNorm"] = (lambda: vision().eval(), IMAGES)
ZOO = LAYERS | PARAMETRISED | ARCHITECTURES


def outputs_of(model, x, rows):
    return model(**{name: each[rows] for name, each in x.items()}).logits if isinstance(x, dict) else model(x[rows])


def clipped_by_a_loop(model, x, y):
    total, parameters = 0, [each for each in model.parameters() if each.requires_grad]
    for row in range(len(y)):
        loss = wavy(outputs_of(model, x, [row]), y[[row]])
        found = torch.autograd.grad(loss, parameters, materialize_grads=True)
        gradient = torch.cat([each.to_dense().flatten() for each in found])
        total = total + gradient * min(1, BOUND / float(gradient.norm()))
    return total.numpy()


def trained(model, x, y, keys=None):
    return recorded(PRIVATE | (keys or {}), model=model, loss=wavy, data=(x, y, np.zeros(len(y))))


@pytest.mark.parametrize("name", ZOO)
def test_it_equals_a_loop_over_single_records(name):
    build, records = ZOO[name]
    model, x, y = build().double(), records(), torch.rand(RECORDS, dtype=torch.float64)
    run = trained(model, x, y)
    assert run.result.privacy.guaranteed
    assert run.result.rounds.completed == 2
    assert any("a loop" in each for each in run.result.warnings) == (name in ("LSTM, packed", "weight_norm of an LSTM"))
    # Some of these models compute parts in float32 whatever their type.
    np.testing.assert_allclose(run.updates["client-0", 1].exact, clipped_by_a_loop(model, x, y), atol=1e-5 * BOUND)


def test_the_zoo_has_every_layer_of_torch_that_can_hold_parameters():
    def has_parameters(kind):
        return hasattr(kind, "reset_parameters") or kind.__name__.startswith(("Transformer", "Multihead", "Parameter"))

    kinds = [each for each in vars(nn).values() if isinstance(each, type) and issubclass(each, nn.Module)]
    abstract = {"RNNBase", "RNNCellBase"}
    assert {each.__name__ for each in kinds if has_parameters(each)} - abstract <= LAYERS.keys()


STATEFUL = {
    "LSTM, time first": (lambda: Calling(nn.LSTM(4, 3), first_output), SEQUENCES),
    "InstanceNorm": (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), IMAGES),
    "max_norm": (lambda: nn.Embedding(20, 3, max_norm=0.5), tokens),
    "spectral_norm": (lambda: nn.utils.spectral_norm(nn.Linear(4, 3)), SEQUENCES),
    "spectral_norm, parametrised": (lambda: parametrizations.spectral_norm(nn.Linear(4, 3)), SEQUENCES),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_layer_that_mixes_or_keeps_state_equals_a_loop_over_fresh_copies(name):
    build, records = STATEFUL[name]
    model, x, y = build().double(), records(), torch.rand(RECORDS, dtype=torch.float64)
    expected = sum(clipped_by_a_loop(copy.deepcopy(model), x[[row]], y[[row]]) for row in range(RECORDS))
    np.testing.assert_allclose(trained(model, x, y).updates["client-0", 1].exact, expected, atol=1e-5 * BOUND)


def test_batch_norm_is_refused():
    with pytest.raises(InputError, match="normalises over the batch"):
        trained(nn.BatchNorm2d(4), IMAGES(), torch.rand(RECORDS))
