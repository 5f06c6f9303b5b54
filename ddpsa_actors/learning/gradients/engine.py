"""Per-record gradients of a model, by the path that its strategy allows.

The paper's linear regression has a closed form, since autograd would cost more than the rest of its round.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.gradients.compact_forms import CompactForm, Dense, Outer
from ddpsa_actors.learning.gradients.hooked_pass import Pass
from ddpsa_actors.learning.gradients.records import Compact, Materialised, RecordGradients
from ddpsa_actors.learning.gradients.strategy import choose_strategy, covering_pass
from ddpsa_actors.learning.inputs import Inputs, tensors_of
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.model import IsolatedModel
from ddpsa_actors.learning.isolation.vectorised import NeedsLoop
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss, squared_error
from ddpsa_actors.privacy.clipping import Clipper

_FEW_PARAMETERS = 16
_FEW_VALUES = 1 << 16
_REMEMBERED_PASSES = 256


class GradientEngine:
    """The engine owns `model` from here on.

    `x` and `y` are the training records, and passes may wait in `spare_bytes`.
    """

    def __init__(
        self, model: nn.Module, loss: Loss, x: Inputs, y: Tensor, spare_bytes: float = 0, hides_count: bool = False
    ) -> None:
        self.model, self.loss, self.layout = model, loss, Layout(model)
        self.isolated = IsolatedModel(model, loss)
        self.strategy = choose_strategy(self.isolated, self.layout, x[:1], y[:1])
        self.has_closed_form = bool(self.strategy.with_rules) and _is_linear_regression(self.isolated, x, y)
        record_bytes = self.strategy.values_per_record * self.layout.dtype.itemsize
        self.chunk_records = self.strategy.records_per_pass(model, x.device)
        """How many records one pass takes."""
        self.kept_chunks = max(1, int(spare_bytes // (record_bytes * self.chunk_records)))
        """How many passes may wait in memory for their bound."""
        size = self.layout.size
        self.materialises = y.is_cpu and (size <= _FEW_PARAMETERS or (size * len(x) <= _FEW_VALUES and not hides_count))
        """The two forms overflow at different sizes, so no secret number of records may choose between them."""
        self._latest_columns: tuple[Tensor, Tensor, tuple[Floats, Floats]] | None = None
        self._is_in_records = _storage_test(x)
        self._norms_at: Callable[[Hashable], dict[int, Floats]] = lru_cache(_REMEMBERED_PASSES)(lambda place: {})

    @property
    def uses_torch(self) -> bool:
        return not (self.materialises and self.has_closed_form)

    def gradients(self, weights: Floats, x: Inputs, y: Tensor, clipper: Clipper, draws: Draws) -> RecordGradients:
        if not self.uses_torch and isinstance(x, Tensor):
            return Materialised(*regression_gradients(weights, *self._by_column(x, y)), clipper)
        self.layout.load(weights)
        forms, losses = self._forms(x, y, draws)
        if not self.materialises:
            self._recall_record_norms(forms)
            return Compact(forms, losses, self.layout, clipper)
        gradients = np.concatenate([forms[name].materialised() for name in self.layout.spans], dtype=np.float64)
        return Materialised(gradients, losses.to(torch.float64).numpy(), clipper)

    def _by_column(self, x: Tensor, y: Tensor) -> tuple[Floats, Floats]:
        """Returns the records as [features, records] and [outputs, records], and keeps those of the latest pass."""
        if self._latest_columns is not None and self._latest_columns[0] is x and self._latest_columns[1] is y:
            return self._latest_columns[2]
        columns = x.numpy().T.copy(), y.numpy().reshape(len(y), -1).T
        self._latest_columns = (x, y, columns) if self._is_in_records(x) else None  # Others may be written to.
        return columns

    def _forms(self, x: Inputs, y: Tensor, draws: Draws) -> tuple[dict[str, CompactForm], Tensor]:
        found, dtype = self._pass(x, y, draws), self.layout.dtype
        forms = {name: form for each in found.hooked for name, form in each.forms(dtype).items()}
        for name, parameter in self.layout.parameters.items():
            if name in found.materialised:
                forms[name] = Dense(found.materialised[name].reshape(len(y), -1).to(dtype))
            elif name not in forms:
                forms[name] = Dense(found.losses.new_zeros(len(y), parameter.numel(), dtype=dtype))
        return forms, found.losses

    def _pass(self, x: Inputs, y: Tensor, draws: Draws) -> Pass:
        if not self.strategy.is_looped:
            with suppress(NeedsLoop):  # These weights may take the model another way than the first did.
                return covering_pass(self.isolated, self.layout, self.strategy.with_rules, x, y, draws)[0]
        parameters, losses = self.layout.parameters, []
        gradients = {name: each.new_zeros(len(y), *each.shape) for name, each in parameters.items()}
        for row, (_, loss) in enumerate(self.isolated.one_by_one(x, y, draws)):
            losses.append(loss.detach())
            if loss.requires_grad:
                found = torch.autograd.grad(loss.sum(), list(parameters.values()), materialize_grads=True)
                for rows, gradient in zip(gradients.values(), found, strict=True):
                    rows[row] = gradient.detach().to_dense()
        return Pass(torch.cat(losses), [], gradients, [])

    def _recall_record_norms(self, forms: dict[str, CompactForm]) -> None:
        """A first layer's inputs are the records themselves, whose norms are the same in every round."""
        for name, form in forms.items():
            if not isinstance(form, Outer):
                continue
            inputs = form.inputs.gradients
            if self._is_in_records(inputs):
                place = inputs.data_ptr(), inputs.shape, inputs.stride(), inputs.dtype, inputs._version
                forms[name] = replace(form, inputs=Dense(inputs, known_norms=self._norms_at(place)))


def _storage_test(records: Inputs) -> Callable[[Tensor], bool]:
    """Returns a test of whether a tensor lies in the records. It is a closure, so that no attribute leads to them."""
    return lambda tensor: any(
        tensor.untyped_storage().data_ptr() == each.untyped_storage().data_ptr() for each in tensors_of(records)
    )


def _is_linear_regression(isolated: IsolatedModel, x: Inputs, y: Tensor) -> bool:
    model = isolated.module
    return (
        type(model) is nn.Linear
        and isinstance(x, Tensor)
        and isolated.takes_batches(x)
        and list(dict(model.named_parameters())) == ["weight", "bias"]
        and all(each.requires_grad and each.dtype == x.dtype == y.dtype for each in model.parameters())
        and isolated.loss is squared_error
        and x.ndim == 2
        and x.is_cpu
        and x.dtype in (torch.float32, torch.float64)
    )


def regression_gradients(weights: Floats, inputs: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Returns the gradients as [parameters, records], and the losses."""
    outputs, records = targets.shape
    gradients = np.empty((len(weights), records))
    with np.errstate(all="ignore"):
        # Unlike a matrix product, einsum uses no threads, whose number would change the last bits.
        errors = np.einsum("oi,ir->or", weights[:-outputs].reshape(outputs, -1), inputs)
        errors += weights[-outputs:, None]
        errors -= targets
        backprops = errors * (2 / outputs)
        np.multiply(backprops[:, None], inputs, out=gradients[:-outputs].reshape(outputs, -1, records))
        gradients[-outputs:] = backprops
        return gradients, np.einsum("or,or->r", errors, errors).astype(np.float64, copy=False) / outputs
