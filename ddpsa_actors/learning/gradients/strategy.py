"""The fastest way to a model's per-record gradients, which one pass on a single record shows.

That record cannot choose the way: under `vmap`, code that reads its values fails whatever they are.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.adapting import batch_norm_advice
from ddpsa_actors.learning.gradients.compact_forms import Dense
from ddpsa_actors.learning.gradients.hooked_pass import Pass, hooked_pass
from ddpsa_actors.learning.gradients.layers import LayerWithRule, layers_with_rules
from ddpsa_actors.learning.inputs import Inputs, tensors_of
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.model import Forward, IsolatedModel
from ddpsa_actors.learning.isolation.vectorised import NeedsLoop
from ddpsa_actors.learning.layout import Layout, bytes_in

# Small passes reuse memory that is already mapped and cached, which a CPU rewards.
_PASS_BYTES = {"cpu": 1 << 25, "cuda": 1 << 31}
_LARGE_PASS_BYTES, _PASS_PER_MODEL = 1 << 30, 3
_MANY_MODULES, _PASS_BYTES_PER_MODULE = 32, 3 << 20
_LARGE_MODEL_BYTES = 1 << 25


@dataclass(frozen=True)
class Strategy:
    values_per_record: int
    """Roughly how many numbers a pass holds for each record."""
    with_rules: list[LayerWithRule] = field(default_factory=list)
    others: dict[str, nn.Parameter] = field(default_factory=dict)
    """The parameters that no per-sample rule covers."""
    is_looped: bool = False
    draws_by_place: bool = False
    """Whether a record's random draws depend on its place in a pass, so that clients must not share one."""
    obstacle: str | None = None
    """What makes the loop necessary."""

    def records_per_pass(self, model: nn.Module, device: torch.device) -> int:
        """Every pass reads all the weights and calls every module, so a large or a deep model needs larger ones."""
        room, size = _PASS_BYTES[device.type], bytes_in(model)
        if size > _LARGE_MODEL_BYTES:
            room = max(room, _LARGE_PASS_BYTES, _PASS_PER_MODEL * size)
        elif (modules := len(list(model.modules()))) > _MANY_MODULES:
            room = max(room, min(_LARGE_PASS_BYTES, modules * _PASS_BYTES_PER_MODULE))
        return max(1, room // (self.values_per_record * Layout(model).dtype.itemsize))


def covering_pass(
    model: IsolatedModel, layout: Layout, layers: list[LayerWithRule], x: Inputs, y: Tensor, draws: Draws
) -> tuple[Pass, list[LayerWithRule]]:
    """Returns a pass with every gradient, and those of the layers whose rules it could use."""
    while True:
        found = hooked_pass(model, layers, _without(layers, layout), x, y, draws)
        if not found.uncovered:
            return found, layers
        layers = [each for each in layers if each not in found.uncovered]


def choose_strategy(model: IsolatedModel, layout: Layout, x: Inputs, y: Tensor) -> Strategy:
    """`x` and `y` are one record."""
    refuse_batch_norm(model.module)
    try:
        activations = _count_activations(model, x)
        found, layers = covering_pass(model, layout, layers_with_rules(model.module), x, y, Draws.of(x, y))
    except NeedsLoop as obstacle:
        return Strategy(2 * layout.size, is_looped=True, obstacle=str(obstacle) if _runs_alike(model, x, y) else None)
    except InputError:
        raise
    except Exception:  # A client meets the same error, and is named.
        return Strategy(2 * layout.size, is_looped=True)
    if not model.takes_batches(x):
        _runs_alike(model, x, y)
    forms = {name: form for each in found.hooked for name, form in each.forms(layout.dtype).items()}
    dense = (each for name, each in layout.parameters.items() if name not in forms or isinstance(forms[name], Dense))
    values = 3 * activations + 2 * sum(each.numel() for each in dense)
    # A recurrent layer's gates are not among the outputs that were counted.
    values += sum(2 * each.backprops[0].numel() for each in found.hooked if isinstance(each.layer.module, nn.RNNBase))
    return Strategy(values, layers, _without(layers, layout), draws_by_place=model.has_drawn_by_place)


def _without(layers: list[LayerWithRule], layout: Layout) -> dict[str, nn.Parameter]:
    covered = {name for layer in layers for name in layer.names.values()}
    return {name: each for name, each in layout.parameters.items() if name not in covered}


def _runs_alike(model: IsolatedModel, x: Inputs, y: Tensor) -> bool:
    """Refuses a model that answers otherwise the second time. It returns False for one that fails."""
    try:
        first, again = (tree_leaves(model.answers(x, y)) for _ in range(2))
    except InputError:
        raise
    except Exception:  # A client meets the same error, and is named.
        return False
    pairs = zip(first, again, strict=False)  # The outputs count too, since a large loss hides a change in them.
    if not all(torch.allclose(one, other, equal_nan=True) for one, other in pairs if isinstance(one, Tensor)):
        raise InputError(
            "The model or the loss gives two answers for the same record and seeds, so a run could not be replayed. "
            "Draw random numbers with torch, and keep no state in globals or closures."
        )
    return True


def _count_activations(model: IsolatedModel, x: Inputs) -> int:
    counts = [each.numel() for each in tensors_of(x)]

    def counting(forward: Forward, *arguments: Any, **keywords: Any) -> Any:
        outputs = forward(*arguments, **keywords)
        first = outputs[0] if isinstance(outputs, tuple) else outputs
        counts.append(first.numel() if isinstance(first, Tensor) else 0)
        return outputs

    layers = [each for each in model.module.modules() if not isinstance(each, torch.jit.ScriptModule)]
    replacements: dict[nn.Module, Forward] = {each: partial(counting, each.forward) for each in layers}
    with torch.no_grad(), model.all_at_once(x, None, Draws.of(x), lambda vectoriser: replacements):
        return sum(counts)


def refuse_batch_norm(model: nn.Module) -> None:
    for path, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise InputError(
                f"Layer {path or 'model'!r} ({type(layer).__name__}) normalises over the batch, and here a batch is "
                f"one record. {batch_norm_advice(model)}"
            )
