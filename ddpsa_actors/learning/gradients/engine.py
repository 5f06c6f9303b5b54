"""Per-record gradients of a model, as norms and as weighted sums."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Block, Floats
from ddpsa_actors.learning.gradients import general
from ddpsa_actors.learning.gradients.pieces import Dense, Piece
from ddpsa_actors.learning.gradients.strategy import choose_strategy, trial_records
from ddpsa_actors.learning.gradients.tuned import tapped_pass
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.privacy.clipping import Clipper

# Small passes reuse memory that is already mapped and cached, which a CPU rewards.
_PASS_BYTES = {"cpu": 1 << 25, "cuda": 1 << 31}
_KEPT_BYTES = 1 << 29


class GradientEngine:
    """Owns `model` from here on. `x` and `y` are records to try it on."""

    def __init__(self, model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> None:
        self.model = model
        self.loss = loss
        self.layout = Layout(model)
        self.strategy = choose_strategy(model, self.layout, loss, *trial_records(x, y))
        record_bytes = self.strategy.values_per_record * self.layout.dtype.itemsize
        self.chunk_records = max(1, _PASS_BYTES[x.device.type] // record_bytes)
        """How many records one pass takes."""
        self.kept_chunks = max(1, _KEPT_BYTES // (record_bytes * self.chunk_records))
        """How many passes may wait in memory for their bound."""

    def input_for(self, x: Tensor) -> Tensor:
        """The records, or a copy if the model would write into them."""
        return x.clone() if self.strategy.changes_input else x

    def gradients(self, x: Tensor, y: Tensor, clipper: Clipper) -> "RecordGradients":
        strategy, parameters = self.strategy, self.layout.parameters
        pieces: dict[str, Piece] = {}
        if strategy.tuned:
            losses, tapped = tapped_pass(self.model, self.loss, strategy.tuned, self.input_for(x), y)
            for each in tapped:
                pieces |= each.pieces(self.layout.dtype)
        if len(pieces) < len(parameters):
            if strategy.is_random:
                pieces = {}
            rest = {name: each for name, each in parameters.items() if name not in pieces}
            compute = general.vectorised if strategy.can_vectorise else general.looped
            losses, gradients = compute(self.model, self.loss, rest, self.input_for(x), y)
            pieces |= {name: Dense(each.reshape(len(x), -1).to(self.layout.dtype)) for name, each in gradients.items()}
        return RecordGradients(pieces, losses, self.layout, clipper)


class RecordGradients:
    """A record whose gradient is not finite counts as zero."""

    def __init__(self, pieces: dict[str, Piece], losses: Tensor, layout: Layout, clipper: Clipper) -> None:
        self._parts: list[tuple[Piece, slice, int]] = []
        self._dtype, self._device = layout.dtype, losses.device
        powers = np.zeros((len(clipper.groups), len(losses)))
        group = 0
        for name, span in layout.spans.items():
            while span.stop > clipper.groups[group].span.stop:
                group += 1
            norms = pieces[name].norms(clipper.order).cpu().numpy()
            powers[group] += norms if clipper.order == 1 else np.square(norms, dtype=np.float64)
            self._parts.append((pieces[name], span, group))
        self.norms: Floats = powers if clipper.order == 1 else np.sqrt(powers)
        """[groups, records]"""
        self.losses: Floats = losses.to("cpu", torch.float64).numpy()
        self.non_finite = ~np.isfinite(self.norms).all(axis=0)
        if self.non_finite.any():
            mask = torch.from_numpy(self.non_finite).to(self._device)
            self._parts = [(piece.erase(mask), span, group) for piece, span, group in self._parts]
            self.norms[:, self.non_finite] = self.losses[self.non_finite] = 0

    def add_sums(self, totals: Floats, factors: Floats, blocks: Iterable[Block]) -> None:
        """Adds each client's gradients, weighted by factors [groups, records], to its row of `totals`."""
        weights = torch.from_numpy(factors).to(self._device, self._dtype)
        for block in blocks:
            if block.size:
                by_group = weights[:, block.rows].reshape(len(weights), block.clients_in_block, block.size)
                for piece, span, group in self._parts:
                    totals[block.clients, span] += piece.sums(by_group[group], block.rows).cpu().numpy()
