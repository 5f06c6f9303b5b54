"""Local steps by ordinary backward passes. Where the client is the unit, its records need no gradients of their own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.learning.descents.careful import PerSampleTrainer
from ddpsa_actors.learning.local_work import Batch, Trained
from ddpsa_actors.learning.torch_settings import seed_torch
from ddpsa_actors.privacy.clipping.clipper import Clipper


class StandardTrainer(PerSampleTrainer):
    def trained(self, batch: Batch, clipper: Clipper) -> Trained:
        engine, sgd, device = self.records.engine, self.sgd, self.records.y.device
        layout, step_size = engine.layout, sgd.step_sizes(batch.clients).item()
        parameters, weights = list(layout.parameters.values()), [each.detach() for each in layout.parameters.values()]
        layout.load(batch.weights)
        # Kept apart from the weights, beside which a small update would lose its last bits.
        moved, first = [torch.zeros_like(each) for each in weights], (0.0, 0)
        for step in range(sgd.steps):
            loss, count, gradients = self._summed_gradient(batch, step, parameters)
            first = first if step else (loss, count)
            if sgd.proximal:
                gradients = list(
                    torch._foreach_add(gradients, moved, alpha=-sgd.learning_rate * sgd.proximal / step_size)
                )
            if self.penalty:
                pull = torch.from_numpy(self.penalty(layout.weights())).to(device) * (sgd.learning_rate / step_size)
                gradients = list(torch._foreach_add(gradients, layout.shaped(pull)))
            torch._foreach_add_(moved, gradients, alpha=step_size)
            torch._foreach_add_(weights, gradients, alpha=-step_size)
        updates, (loss, count) = torch.cat([each.reshape(-1) for each in moved]).numpy(force=True)[None], first
        if not np.isfinite(loss + updates.sum()):
            return super().trained(batch, clipper)
        return Trained(updates, np.array([loss]), np.array([float(count)]), np.zeros(1), np.array([count]))

    def _summed_gradient(self, batch: Batch, step: int, parameters: list[Any]) -> tuple[float, int, list[Tensor]]:
        records, engine = self.records, self.records.engine
        rows, _ = records.draw(batch.clients, batch.round, step)
        x, y, total, gradients = records.x[rows], records.y[rows], 0.0, list[Tensor]()
        for start in range(0, len(y), engine.chunk_records):
            some = slice(start, start + engine.chunk_records)
            seed_torch(records.seed_for(batch, step, start), y.device)
            loss = engine.loss(engine.model(engine.input_for(x[some])), y[some]).sum()
            total += loss.item()
            if loss.requires_grad:
                found = [each.to_dense() for each in torch.autograd.grad(loss, parameters, materialize_grads=True)]
                gradients = list(torch._foreach_add(gradients, found)) if gradients else found
        return total, len(y), gradients or [torch.zeros_like(each) for each in parameters]
