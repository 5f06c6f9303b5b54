"""The sizes of a scenario's trainable tensors. Linear models and MLPs need no torch for that."""

import math
from itertools import pairwise

from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.clipping.clipper import Group, groups_of
from ddpsa_actors.scenario.schema import Scenario


def groups_for(scenario: Scenario, supplied: Supplied, dataset: Dataset) -> list[Group]:
    settings = scenario.model
    if supplied.model is not None or settings.kind not in ("linear", "mlp"):
        from ddpsa_actors.learning.layout import Layout
        from ddpsa_actors.simulation.assembly.problem import starting_model

        return Layout(starting_model(scenario, supplied, dataset)).groups(scenario.clip_per)
    inputs, outputs = (math.prod(each.shape[1:]) for each in dataset.train)
    hidden = settings.hidden if settings.kind == "mlp" else []
    sizes: dict[str, int] = {}
    for number, (width, next_width) in enumerate(pairwise([inputs, *hidden, len(dataset.classes) or outputs])):
        sizes |= {f"{number}.weight": width * next_width, f"{number}.bias": next_width}
    return groups_of(sizes, scenario.clip_per)
