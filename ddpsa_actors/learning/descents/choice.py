"""The fastest descent that a model allows."""

from ddpsa_actors.learning.descents.careful import Careful, DrawnRecords
from ddpsa_actors.learning.descents.plain import Plain
from ddpsa_actors.learning.descents.together import Together, suits_together
from ddpsa_actors.learning.local_work import LocalSgd
from ddpsa_actors.learning.optimizer import GradientAt


def descent_for(records: DrawnRecords, sgd: LocalSgd, penalty: GradientAt | None) -> Careful:
    engine = records.engine
    is_precise = all(each.dtype == engine.layout.dtype for each in engine.layout.parameters.values())
    if sgd.steps == 1 or not (engine.uses_torch and engine.strategy.may_batch and is_precise):
        return Careful(records, sgd, penalty)
    return (Together if penalty is None and suits_together(engine, sgd) else Plain)(records, sgd, penalty)
