"""Per-record gradients of a model, by the path that its strategy allows.

The paper's linear regression has a closed form, since autograd would cost more than the rest of its round.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.gradients.compact_forms import CompactForm, Dense, Outer
from ddpsa_actors.learning.gradients.general import (
    Gradients,
    looped,
    looped_beside_rules,
    vectorised,
    vectorised_beside_rules,
)
from ddpsa_actors.learning.gradients.hooked_pass import hooked_pass
from ddpsa_actors.learning.gradients.kept_state import StateWatch
from ddpsa_actors.learning.gradients.layers import rule_for
from ddpsa_actors.learning.gradients.mixing import BatchOperations
from ddpsa_actors.learning.gradients.model_trial import ModelTrial
from ddpsa_actors.learning.gradients.records import Compact, Materialised, RecordGradients
from ddpsa_actors.learning.gradients.strategy import TrialTerms, choose_strategy
from ddpsa_actors.learning.inputs import Inputs, tensors_of
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss, squared_error
from ddpsa_actors.learning.torch_settings import seed_torch
from ddpsa_actors.privacy.clipping import Clipper

_FEW_PARAMETERS = 16
_FEW_VALUES = 1 << 16
_REMEMBERED_PASSES = 256


class GradientEngine:
    """The engine owns `model` from here on.

    `x` and `y` are the training records, on which it may be refused, and passes may wait in `spare_bytes`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        x: Inputs,
        y: Tensor,
        spare_bytes: float = 0,
        terms: TrialTerms | None = None,
    ) -> None:
        self.model = model
        self.loss = loss
        self.layout = Layout(model)
        self.state = StateWatch(model, loss)
        terms = terms or TrialTerms()
        self.strategy = choose_strategy(ModelTrial(model, self.layout, loss, x, y), self.state, terms)
        if terms.claims_epsilon:
            self.state.settle()
        self.has_closed_form = (
            bool(self.strategy.with_rules) and isinstance(x, Tensor) and is_linear_regression(model, loss, x, y)
        )
        record_bytes = self.strategy.values_per_record * self.layout.dtype.itemsize
        self.chunk_records = self.strategy.records_per_pass(model, x.device)
        """How many records one pass takes."""
        self.kept_chunks = max(1, int(spare_bytes // (record_bytes * self.chunk_records)))
        """How many passes may wait in memory for their bound."""
        size = self.layout.size
        self.materialises = y.is_cpu and (size <= _FEW_PARAMETERS or size * len(x) <= _FEW_VALUES)
        """The two forms overflow at different sizes, so a secret sample's size must not choose between them."""
        self.has_strayed = False
        """It is set when some record of a pass takes the model a way that a per-sample rule cannot follow."""
        self._latest_columns: tuple[Tensor, Tensor, tuple[Floats, Floats]] | None = None
        self._is_in_records = _storage_test(x)
        self._norms_at: Callable[[Hashable], dict[int, Floats]] = lru_cache(_REMEMBERED_PASSES)(lambda place: {})

    @property
    def uses_torch(self) -> bool:
        return not (self.materialises and self.has_closed_form)

    def gradients(
        self, weights: Floats, x: Inputs, y: Tensor, clipper: Clipper, seed: Callable[[], int]
    ) -> RecordGradients:
        """`seed` gives the seed for the model's random layers."""
        if not self.uses_torch and isinstance(x, Tensor):
            return Materialised(*regression_gradients(weights, *self._by_column(x, y)), clipper)
        self.layout.load(weights)
        seed_torch(seed(), x.device)
        forms, losses = self._forms(x, y)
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

    def _forms(self, x: Inputs, y: Tensor) -> tuple[dict[str, CompactForm], Tensor]:
        strategy, parameters = self.strategy, self.layout.parameters
        forms: dict[str, CompactForm] = {}
        if found := self._pass_by_rules(x, y):
            losses, forms = found.losses, self._as_forms(found)
        if len(forms) < len(parameters):
            if strategy.is_random:
                forms = {}  # A second pass draws other masks.
            rest = {name: each for name, each in parameters.items() if name not in forms}
            compute = vectorised if strategy.can_vectorise else looped
            losses, gradients = compute(self.model, self.loss, rest, self.input_for(x), y)
            forms |= self._as_forms(Gradients(losses, [], gradients))
        return forms, losses

    def _pass_by_rules(self, x: Inputs, y: Tensor) -> Gradients | None:
        strategy, model, loss = self.strategy, self.model, self.loss
        if not strategy.with_rules:
            return None
        if not (strategy.is_random and strategy.others):
            seen = BatchOperations(len(y))
            with seen if strategy.may_regroup_later else nullcontext():
                found = hooked_pass(model, loss, strategy.with_rules, self.input_for(x), y)
            has_regrouped = seen.has_moved_rows or (bool(seen.groupings) and not strategy.groups_as_tried)
            self.has_strayed |= has_regrouped or len(found.hooked) < found.layers_called
            return Gradients(found.losses, [] if has_regrouped else found.hooked, {})
        if strategy.can_vectorise:
            return vectorised_beside_rules(
                model, loss, strategy.with_rules, strategy.output_shapes, strategy.others, self.input_for(x), y
            )
        return looped_beside_rules(model, loss, strategy.with_rules, strategy.others, x, y)

    def _as_forms(self, found: Gradients) -> dict[str, CompactForm]:
        dtype, records = self.layout.dtype, len(found.losses)
        forms = {name: form for each in found.hooked for name, form in each.forms(dtype).items()}
        return forms | {name: Dense(each.reshape(records, -1).to(dtype)) for name, each in found.materialised.items()}

    def _recall_record_norms(self, forms: dict[str, CompactForm]) -> None:
        """A first layer's inputs are the records themselves, whose norms are the same in every round."""
        for name, form in forms.items():
            if not isinstance(form, Outer):
                continue
            inputs = form.inputs.gradients
            if self._is_in_records(inputs):
                place = inputs.data_ptr(), inputs.shape, inputs.stride(), inputs.dtype, inputs._version
                forms[name] = replace(form, inputs=Dense(inputs, known_norms=self._norms_at(place)))

    def trial_on_stand_ins(self) -> ModelTrial:
        """Returns a trial of the model on three of the public records that its strategy was chosen on."""
        assert self.strategy.stand_ins is not None
        x, y = self.strategy.stand_ins
        return ModelTrial(self.model, self.layout, self.loss, x[:3], y[:3])

    def input_for(self, x: Inputs) -> Inputs:
        """Returns the records, or a copy if the model would write into them."""
        return x.clone() if self.strategy.changes_input else x


def _storage_test(records: Inputs) -> Callable[[Tensor], bool]:
    """Returns a test of whether a tensor lies in the records. It is a closure, so that no attribute leads to them."""
    return lambda tensor: any(
        tensor.untyped_storage().data_ptr() == each.untyped_storage().data_ptr() for each in tensors_of(records)
    )


def is_linear_regression(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> bool:
    kinds = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
    hooks = (getattr(model, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}") for kind in kinds)
    return (
        type(model) is nn.Linear
        and rule_for(model) is not None
        and not any(hooks)
        and list(dict(model.named_parameters())) == ["weight", "bias"]
        and all(each.requires_grad and each.dtype == x.dtype == y.dtype for each in model.parameters())
        and loss is squared_error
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
