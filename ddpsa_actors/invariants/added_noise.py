"""The noise in a reading: in steps where it is added to whole numbers, and otherwise in the model's units."""

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.protocol.readings import Outcome, Update


def noise_of(update: Update) -> Floats:
    return update.noise if update.noise_in_steps is None else update.noise_in_steps.astype(np.float64)


def central_noise_of(outcome: Outcome, plan: Plan, bounds: Floats | None) -> Floats:
    assert outcome.released is not None
    assert outcome.total is not None
    if not (plan.lattice and plan.noise.is_on_lattice):
        return outcome.released - outcome.total
    lattice = plan.lattice.at(bounds)
    added = lattice.ring.subtract(lattice.encode(outcome.released), lattice.encode(outcome.total))
    return lattice.ring.to_signed(added).astype(np.float64)
