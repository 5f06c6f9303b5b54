"""The fastest descent that a model allows."""

from contextlib import suppress

import torch

from ddpsa_actors.learning.descents.careful import DrawnRecords, PerSampleTrainer
from ddpsa_actors.learning.descents.plain import StandardTrainer
from ddpsa_actors.learning.descents.together import BatchedTrainer, suits_batched_trainer
from ddpsa_actors.learning.gradients.agreement import agree
from ddpsa_actors.learning.gradients.model_trial import ModelTrial, tamed, trial_records
from ddpsa_actors.learning.local_work import LocalSgd
from ddpsa_actors.learning.optimizer import GradientAt


def trainer_for(records: DrawnRecords, sgd: LocalSgd, penalty: GradientAt | None) -> PerSampleTrainer:
    engine = records.engine
    is_precise = all(each.dtype == engine.layout.dtype for each in engine.layout.parameters.values())
    if sgd.steps == 1 or not (engine.uses_torch and engine.strategy.may_batch and is_precise):
        return PerSampleTrainer(records, sgd, penalty)
    _lay_channels_last_if_alike(records)
    return (BatchedTrainer if penalty is None and suits_batched_trainer(engine, sgd) else StandardTrainer)(
        records, sgd, penalty
    )


def _lay_channels_last_if_alike(records: DrawnRecords) -> None:
    """Pooling is then several times as fast on a CPU. A model that cannot take it, as with `view`, stays as it is."""
    engine, (x, y) = records.engine, trial_records(records.x, records.y, few=True)
    kernels = [each for each in engine.layout.parameters.values() if each.ndim == 4 and each.is_cpu]
    if not kernels:
        return
    trial = ModelTrial(engine.model, engine.layout, engine.loss, tamed(x), tamed(y)).on_stand_ins()
    before, usual = [each.data for each in kernels], trial.ordinary_gradient()
    for kernel in kernels:
        kernel.data = kernel.data.to(memory_format=torch.channels_last)
    with suppress(Exception):
        if all(map(agree, usual.values(), trial.ordinary_gradient().values())):
            return
    for kernel, data in zip(kernels, before, strict=True):
        kernel.data = data
