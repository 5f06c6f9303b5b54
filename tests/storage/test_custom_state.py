"""State that a user's classes keep between rounds, across a resume."""

from collections import defaultdict

import numpy as np
import pytest
from support import cheat, interrupt, small, tree

import ddpsa_actors
from ddpsa_actors.actors import Cast, Client, ClientSteps, ParameterServer


def feeding_back(listed, where):
    class Steps(ClientSteps):
        remembers = listed
        if where == "class":
            last = defaultdict(float)

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.constant = np.ones(3)
            if where == "instance":
                self.last = defaultdict(float)

        def noise(self, bounds, batch):
            noise = super().noise(bounds, batch)
            if where == "late" and batch.round == 1:
                self.last = {}
            for row, client in enumerate(batch.clients):
                earlier = self.last[client] if where != "late" else getattr(self, "last", {}).get(client, 0)
                noise[row] += earlier / 2
                getattr(self, "last", {})[client] = noise[row].copy()
            return noise

    return Cast(client=type("FeedsBack", (Client,), {"steps": Steps}))


def momentum(listed):
    class Momentum(ParameterServer):
        remembers, velocity = listed, 0.0

        def release(self, total):
            self.velocity = 0.9 * self.velocity + total
            super().release(self.velocity)

    return Cast(parameter_server=Momentum)


CASTS = {
    "Steps.last": lambda listed: feeding_back(listed, "instance"),
    "Steps.last, of the class": lambda listed: feeding_back(listed, "class"),
    "Steps.last, set late": lambda listed: feeding_back(listed, "late"),
    "Momentum.velocity": momentum,
}


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("name", CASTS)
def test_listed_state_is_kept_and_other_state_refuses_a_resume(name, is_listed):
    attribute, scenario = name.partition(",")[0], small({"training.rounds": 6})
    listed = (attribute.partition(".")[2],) if is_listed else ()
    whole = ddpsa_actors.run(scenario, actors=CASTS[name](listed), out="whole")
    interrupt(scenario, 3, actors=CASTS[name](listed))
    assert ddpsa_actors.resume("whole", actors=CASTS[name](listed)).digest == whole.digest
    if is_listed:
        assert ddpsa_actors.resume("run", actors=CASTS[name](listed)).digest == whole.digest
        return
    before = tree("run")
    with pytest.raises(ddpsa_actors.InputError, match=f"{attribute} changed during the run"):
        ddpsa_actors.resume("run", actors=CASTS[name](listed))
    assert tree("run") == before


def test_the_steps_of_a_cheating_client_are_kept_too():
    scenario = small({"training.rounds": 6} | cheat(["client-1"], "scale", factor=2))
    interrupt(scenario, 3, actors=feeding_back(("last",), "instance"))
    resumed = ddpsa_actors.resume("run", actors=feeding_back(("last",), "instance"))
    assert resumed.digest == ddpsa_actors.run(scenario, actors=feeding_back(("last",), "instance")).digest
