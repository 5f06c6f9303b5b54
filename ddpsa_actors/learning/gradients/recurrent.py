"""The per-sample gradient rule of torch's RNN, LSTM and GRU.

Each of their weights multiplies one vector at every step, as a linear layer on a sequence does. So the rule takes the
steps itself, and keeps what each weight multiplied and what came back to the product.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddpsa_actors.learning.gradients.compact_forms import CompactForm, Dense, summed_over_positions
from ddpsa_actors.learning.isolation.vectorised import gru_step, lstm_step

State = tuple[Tensor, ...]
"""The hidden state, and an LSTM's cell state, each as [records, width]."""


class _Product(NamedTuple):
    weight: str
    bias: str
    inputs: slice
    outputs: slice
    """Their places on the last axis of the layer's inputs and backprops."""


def _products(layer: nn.RNNBase) -> Iterator[_Product]:
    """Only a GRU treats the product of its state apart from that of its input. Other cells add the two at once."""
    inputs = outputs = slice(0, 0)
    for name in (each for each in layer._flat_weights_names if each.startswith("weight")):
        rows, columns = getattr(layer, name).shape
        inputs = slice(inputs.stop, inputs.stop + columns)
        if "_hh_" not in name or isinstance(layer, nn.GRU):
            outputs = slice(outputs.stop, outputs.stop + rows)
        yield _Product(name, name.replace("weight", "bias"), inputs, outputs)


def recurrent_forms(layer: Any, names: dict[str, str], inputs: Tensor, backprops: Tensor) -> dict[str, CompactForm]:
    forms: dict[str, CompactForm] = {}
    for product in _products(layer):
        own = backprops[..., product.outputs]
        if product.weight in names:
            forms[names[product.weight]] = summed_over_positions(own, inputs[..., product.inputs])
        if product.bias in names:
            forms[names[product.bias]] = Dense(own.sum(1))
    return forms


def unrolled(
    layer: nn.RNNBase, zeros: Callable[[int, int, int], Tensor], input: Any, hx: Any = None
) -> tuple[Any, Tensor]:
    """Returns what the layer returns, and all that its weights multiplied as [records, steps, values].

    `zeros(records, steps, values)` is added to the products, so that its gradient is theirs.
    """
    sequences, products = input if layer.batch_first else input.transpose(0, 1), list(_products(layer))
    records, steps, _ = sequences.shape
    directions, is_lstm = 1 + layer.bidirectional, isinstance(layer, nn.LSTM)
    widths = [layer.proj_size or layer.hidden_size, *[layer.hidden_size] * is_lstm]
    if hx is None:
        first = [input.new_zeros(layer.num_layers * directions, records, width) for width in widths]
    else:
        layer.check_forward_args(input, hx, None)
        first = list(hx) if is_lstm else [hx]
    sizes = {each.outputs.start: each.outputs.stop - each.outputs.start for each in products}
    offsets = iter(zeros(records, steps, sum(sizes.values())).split(list(sizes.values()), dim=2))
    multiplied, last = list[Tensor](), list[State]()
    for depth in range(layer.num_layers):
        if depth and layer.dropout:
            sequences = functional.dropout(sequences, layer.dropout, layer.training)
        outputs = []
        for suffix in (f"l{depth}", f"l{depth}_reverse")[:directions]:
            cell = _Cell(layer, suffix, offsets)
            outputs.append(cell.run(sequences, tuple(each[len(last)] for each in first)))
            multiplied += cell.multiplied
            last.append(cell.state)
        sequences = torch.cat(outputs, dim=2) if layer.bidirectional else outputs[0]
    finals = tuple(map(torch.stack, zip(*last, strict=True)))
    answer = sequences if layer.batch_first else sequences.transpose(0, 1).contiguous()
    return (answer, finals if is_lstm else finals[0]), torch.cat(multiplied, dim=2)


class _Cell:
    """This is one direction of one of the stacked layers."""

    state: State
    multiplied: list[Tensor]

    def __init__(self, layer: nn.RNNBase, suffix: str, offsets: Iterator[Tensor]) -> None:
        self._mode, self._is_reverse = layer.mode, suffix.endswith("reverse")
        self._own = {
            name.removesuffix(f"_{suffix}"): getattr(layer, name).detach()
            for name in layer._flat_weights_names
            if name.endswith(f"_{suffix}")
        }
        self._offsets = [next(offsets) for _ in range(1 + (layer.mode == "GRU" or layer.proj_size > 0))]

    def run(self, sequences: Tensor, state: State) -> Tensor:
        own, (of_input, *of_others) = self._own, self._offsets
        from_input = functional.linear(sequences, own["weight_ih"], own.get("bias_ih")) + of_input
        by_step = list(zip(*(each.unbind(1) for each in (from_input, *of_others)), strict=True))
        rows = []
        for given in reversed(by_step) if self._is_reverse else by_step:
            state, multiplied = self._step(state, *given)
            rows.append((state[0], *(each.detach() for each in multiplied)))
        if self._is_reverse:
            rows.reverse()
        outputs, *multiplied = (torch.stack(each, 1) for each in zip(*rows, strict=True))
        self.state, self.multiplied = state, [sequences.detach(), *multiplied]
        return outputs

    def _step(self, state: State, from_input: Tensor, offset: Any = None) -> tuple[State, list[Tensor]]:
        """Returns the next state, and what the weights of the state and of any projection multiplied."""
        own, before = self._own, state[0]
        from_state = functional.linear(before, own["weight_hh"], own.get("bias_hh"))
        if self._mode == "GRU":
            return (gru_step(from_input, from_state + offset, before),), [before]
        if self._mode != "LSTM":
            activation = torch.tanh if self._mode == "RNN_TANH" else torch.relu
            return (activation(from_input + from_state),), [before]
        hidden, memory = lstm_step(from_input + from_state, state[1])
        if offset is None:
            return (hidden, memory), [before]
        return (functional.linear(hidden, own["weight_hr"]) + offset, memory), [before, hidden]
