"""Which of a model's layers could take the tuned path."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor, nn

from ddpsa_actors.learning.gradients.layers import PerSampleRule, rule_for


class LayerWithRule(NamedTuple):
    module: nn.Module
    rule: PerSampleRule
    names: dict[str, str]
    """From "weight" or "bias", where trainable, to its name in the model."""
    is_common: bool = False
    """It gets the same input for the whole batch, as an embedding of positions does."""

    def for_each_record(self, inputs: Tensor, records: int) -> Tensor:
        """A common input is given a row for each record. Otherwise their gradients would come back added up."""
        if not self.is_common:
            return inputs
        return inputs.expand(records, *inputs.shape[inputs.ndim > 1 and len(inputs) == 1 :])

    def parameters(self) -> list[nn.Parameter]:
        return [getattr(self.module, name) for name in self.names]


def layers_with_rules(model: nn.Module) -> list[LayerWithRule]:
    """The stock layers with trainable parameters that no other layer shares."""
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    layers = []
    for path, module in model.named_modules():
        trainable = {name: each for name, each in module.named_parameters(recurse=False) if each.requires_grad}
        is_tied = any(owners[id(each)] > 1 for each in trainable.values())
        if trainable and not is_tied and (rule := rule_for(module)):
            layers.append(LayerWithRule(module, rule, {name: f"{path}.{name}".lstrip(".") for name in trainable}))
    return layers
