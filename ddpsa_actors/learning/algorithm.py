"""An algorithm says how a client trains under client-level privacy, and what the parameter server makes of the sums.

It runs before clipping on one client's records, and after the noise on sums. So it cannot weaken epsilon.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import RunError
from ddpsa_actors.learning.batches import Batch, Clipped, slices
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.layout import Layout, copy_of, marks_in
from ddpsa_actors.learning.local_training import PerSampleTrainer, StepLosses, Trained, clipped_updates
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.torch_settings import seed_torch
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.runtime.state import State

UPDATE = "update"
Vectors = dict[str, Tensor]


class Algorithm:
    """An algorithm is federated averaging, with the steps that you override. It needs `privacy.unit = "client"`.

    All that a client sends is clipped as one unit, so epsilon stays guaranteed. Keep nothing on `self`: each client has
    its `client.state`, and the parameter server its `server.state`.
    """

    sends: ClassVar[Mapping[str, int | None]] = {}
    """The vectors that a client sends beside its update, each with its length, or None for that of the update."""
    sends_back: ClassVar[Mapping[str, int | None]] = {}
    """The vectors that the parameter server sends with the model, in the same form. They begin as zeros."""
    options: Mapping[str, Any] = {}
    """The scenario's `training.algorithm_options`."""

    def train(self, client: "ClientSide") -> Mapping[str, Tensor] | None:
        """Moves `client.weights`, and returns the vectors that `sends` names. The update is how far they moved."""
        for _ in range(client.steps):
            client.weights = client.weights - client.learning_rate * self.direction(client, client.gradient())
        return None

    def direction(self, client: "ClientSide", gradient: Tensor) -> Tensor:
        """Returns what one local step takes from the weights, before the learning rate."""
        return gradient

    def after_clipping(self, client: "ClientSide", sent: Vectors) -> None:
        """Is shown the "update" and the further vectors as they were clipped, and can keep them in `client.state`."""

    def use_sums(self, server: "ServerSide", sums: Vectors) -> None:
        """Takes the noisy sums of the clients' "update" and further vectors, and moves the model."""
        server.step(sums[UPDATE] / server.expected_clients)

    def is_personal(self, name: str) -> bool:
        """Says whether the parameter of that name stays with each client. It is then never sent or published."""
        return False

    def personalise(self, client: "ClientSide") -> None:
        """Sets `client.weights` to the client's own model. If you override it, that model scores its held-out rows."""


class ClientSide:
    """This is what one client has in one round. Weights and gradients are flat tensors of all trainable parameters."""

    index: int
    round: int
    state: State
    """What this client kept in its earlier rounds: tensors, arrays, numbers, text, and lists and dicts of those."""
    start: Tensor
    """The round's model. Its personal parameters are as the run began."""
    received: Vectors
    """The vectors that `sends_back` names."""
    steps: int
    """The scenario's `training.local_steps`."""
    learning_rate: float
    """The scenario's `training.local_learning_rate`."""
    personal: Tensor
    """For each weight, whether it is personal."""
    spans: Mapping[str, slice]
    """Where each parameter lies in the weights, by name."""

    def __init__(
        self,
        start: Tensor,
        new_model: Callable[[], nn.Module],
        records: Callable[[], tuple[Inputs, Tensor]],
        gradient_at: Callable[[Tensor], Tensor],
        loss_of: Callable[[nn.Module, Inputs, Tensor], Tensor],
        **public: Any,
    ) -> None:
        """The rest is in closures, so that no attribute leads to another client's records."""
        vars(self).update(public, start=start)
        self._weights, self._held = start.clone(), list[tuple[Tensor, Tensor]]()
        self._new_model, self._records, self._gradient_at, self._loss_of = new_model, records, gradient_at, loss_of

    @property
    def weights(self) -> Tensor:
        """Returns the weights as they are now. Assign to it, change it in place, or train `model`."""
        for parameter, part in self._held:
            if parameter.data_ptr() != part.data_ptr():  # It was given new data, or it has another type.
                part.copy_(parameter.detach())
        self._bind()
        return self._weights

    @weights.setter
    def weights(self, values: Tensor) -> None:
        self._weights.copy_(values.detach().reshape(self._weights.shape))
        self._bind()

    @cached_property
    def model(self) -> nn.Module:
        """Returns this client's own copy of the model, whose parameters are `weights`."""
        layout = Layout(model := self._new_model())
        self._held = list(zip(layout.parameters.values(), layout.shaped(self._weights), strict=True))
        self._bind()
        return model

    @cached_property
    def records(self) -> tuple[Inputs, Tensor]:
        """Returns this client's inputs and targets, with one row for each record. Single targets are [records]."""
        return self._records()

    def loss(self) -> Tensor:
        """Returns the scenario's loss of `model`, as the mean over all of `records`. Torch can differentiate it."""
        return self._loss_of(self.model, *self.records)

    def gradient(self) -> Tensor:
        """Returns the gradient of the mean loss at `weights`, with any penalty and FedProx's pull.

        Each call draws a fresh sample of the records at `training.sample_rate`.
        """
        return self._gradient_at(self.weights)

    def _bind(self) -> None:
        for parameter, part in self._held:
            parameter.data = part.to(parameter.dtype)


@dataclass
class ServerSide:
    """This is what the parameter server has in one round. Its tensors are float64, and hold no personal parameter."""

    round: int
    clients: int
    """How many clients the federation has."""
    expected_clients: float
    """The expected size of a cohort. Divide by this, since the true size could show who was sampled."""
    weights: Tensor
    """The model. Assign to it, or call `step`."""
    sent_back: Vectors
    """The vectors that `sends_back` names, as the next round's clients will get them."""
    state: State
    """What it kept in earlier rounds, in the same forms as a client's."""
    _stepped: Callable[[Floats, Floats], Floats]

    def step(self, gradient: Tensor) -> None:
        """Moves `weights` by one step of the scenario's optimizer."""
        self.weights = torch.from_numpy(self._stepped(*map(_array, (self.weights, gradient)))).double()


@dataclass(frozen=True)
class Procedure:
    """This is an algorithm as a run holds it, for a model of a known size. Each call gets a fresh copy of it."""

    prototype: Algorithm
    parameters: int
    """How many parameters the clients share."""

    @property
    def name(self) -> str:
        return type(self.prototype).__name__

    @cached_property
    def sent(self) -> dict[str, int]:
        return {UPDATE: self.parameters} | self._lengths(self.prototype.sends)

    @cached_property
    def sent_back(self) -> dict[str, int]:
        return self._lengths(self.prototype.sends_back)

    @property
    def personalises(self) -> bool:
        return type(self.prototype).personalise is not Algorithm.personalise

    @contextmanager
    def fresh(self) -> Iterator[Algorithm]:
        """What the copy keeps would be lost without a word, so that is an error."""
        if not vars(self.prototype):
            yield (own := copy.copy(self.prototype))
            changed = list(vars(own))
        else:
            yield (own := copy.deepcopy(self.prototype))
            changed = [name for name, each in vars(own).items() if marks_in(each) != self._marks.get(name)]
        if changed:
            raise RunError(
                f"{self.name} changed self.{changed[0]}, which no other call sees. Keep it in client.state or in "
                "server.state, or for one round on the client itself."
            )

    @cached_property
    def _marks(self) -> dict[str, list[str]]:
        return {name: marks_in(each) for name, each in vars(copy.deepcopy(self.prototype)).items()}

    def _lengths(self, declared: Mapping[str, int | None]) -> dict[str, int]:
        return {name: self.parameters if length is None else length for name, length in declared.items()}


def named(values: Floats | None, lengths: Mapping[str, int], like: Tensor | None = None) -> Vectors:
    """Cuts a copy of the values into tensors, of the type and on the device of `like`, or else of float64."""
    whole = torch.tensor(np.zeros(sum(lengths.values())) if values is None else values)
    whole = whole.double() if like is None else whole.to(like)
    return dict(zip(lengths, whole.split(list(lengths.values())), strict=True)) if lengths else {}


def joined(vectors: Mapping[str, Any], lengths: Mapping[str, int], what: str) -> Floats:
    """Lays the vectors end to end. `what` names their declaration."""
    is_mapping = isinstance(vectors, Mapping)
    found = {name: _array(each).ravel() for name, each in vectors.items()} if is_mapping else {}
    given = {name: len(each) for name, each in found.items()} if is_mapping else type(vectors).__name__
    if given != lengths:
        raise RunError(f"{what} declares vectors of the lengths {dict(lengths)}, and the algorithm gave {given}.")
    return np.concatenate([np.zeros(0, np.float32), *(found[name] for name in lengths)])


def _mean_loss(problem: Problem, model: nn.Module, x: Inputs, y: Tensor) -> Tensor:
    """A user's loss gets one record at a time, as it does everywhere."""
    size = len(y) if problem.task.custom_loss is None else 1
    return torch.stack([problem.loss(model(x[rows]), y[rows]).mean() for rows in slices(0, len(y), size)]).mean()


def _array(values: Any) -> Floats:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


@dataclass(frozen=True)
class AlgorithmTrainer(PerSampleTrainer):
    """An algorithm trains each client by itself. A client's state goes in with the batch, and a copy comes out."""

    procedure: Procedure
    first_weights: Floats
    personal: Tensor
    by_backward_passes: bool

    @property
    def takes_many(self) -> bool:
        return True

    def clipped(self, batch: Batch, clipper: Clipper, watched: Sequence[int]) -> Clipped:
        rows = [self._clipped(batch, client, clipper, row in watched) for row, client in enumerate(batch.clients)]
        return Clipped.stacked(rows)

    def own_weights(self, batch: Batch) -> Floats:
        """Returns the personal model of the batch's one client. Its state stays as it is."""
        client, _ = self._side_of(batch, batch.clients[0])
        with self.procedure.fresh() as algorithm:
            algorithm.personalise(client)
        return _array(client.weights)

    def _clipped(self, batch: Batch, index: int, clipper: Clipper, is_watched: bool) -> Clipped:
        size, lengths = self.records.problem.dataset.sizes[index], self.procedure.sent
        client, losses = self._side_of(batch, index)
        start, row = client.start.clone(), np.zeros(clipper.length, batch.weights.dtype)
        with self.procedure.fresh() as algorithm:
            if size:
                further = algorithm.train(client)
                declared = {name: length for name, length in lengths.items() if name != UPDATE}
                row[: lengths[UPDATE]] = _array((start - client.weights)[~self.personal])
                row[lengths[UPDATE] :] = joined({} if further is None else further, declared, "`sends`")
            first, non_finite = losses[0] if losses else StepLosses(), sum(each.non_finite for each in losses)
            loss_sums, counts, skipped = np.array([[first.total], [first.records], [non_finite]], float)
            trained = Trained(row[None], loss_sums, counts, skipped, np.array([size]))
            clipped = clipped_updates(trained, np.array([size > 0]), batch.bounds, clipper, [0] if is_watched else [])
            if size:
                algorithm.after_clipping(client, named(clipped.sums[0], lengths, start))
        return replace(clipped, states={0: client.state})

    def _side_of(self, batch: Batch, index: int) -> tuple[ClientSide, list[StepLosses]]:
        """Also returns the list in which each gradient leaves its losses."""
        records, sgd, device, losses = self.records, self.sgd, self.personal.device, list[StepLosses]()
        start, rows = torch.tensor(self.first_weights, device=device), records.problem.dataset.rows_of(index)
        start[~self.personal] = torch.from_numpy(batch.weights).to(start)
        anchor, own = _array(start).copy(), batch._replace(clients=(index,), bounds=None)

        def gradient_at(weights: Tensor) -> Tensor:
            at = _array(weights).copy()
            total, of_losses = self.gradient_sum(own._replace(weights=at), len(losses), self.by_backward_passes)
            losses.append(of_losses)
            mean = total / float(sgd.expected_batches[index])
            if sgd.proximal or self.penalty:
                mean = mean + sgd.pull(at, anchor - at, self.penalty) / sgd.learning_rate
            return torch.from_numpy(mean).to(weights)

        seed_torch(records.streams.torch_seed(f"torch/algorithm/{index}/{batch.round}", batch.round), device)
        return ClientSide(
            start,
            lambda: copy_of(records.problem.model).to(device),
            lambda: (records.x[rows].clone(), records.y[rows].clone()),
            gradient_at,
            partial(_mean_loss, records.problem),
            index=index,
            round=batch.round,
            state=copy.deepcopy(batch.states.get(index, {})),
            received=named(batch.sent_back, self.procedure.sent_back, start),
            steps=sgd.steps,
            learning_rate=sgd.learning_rate,
            personal=self.personal.clone(),
            spans=dict(records.engine.layout.spans),
        ), losses
