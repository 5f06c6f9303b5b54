"""The parties that cheat."""

from ddpsa_actors.actors.cast import BUILT_IN_ACTORS
from ddpsa_actors.cheats.cheat import AddsNoiseInTheRing, Behaviour, Cheat, Cheats, SitsOut
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.scenario.modes import names_a_class
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.user_code import load_subclass
from ddpsa_actors.simulation.assembly.registered import class_in


def cheats_for(setup: Setup, problem: Problem) -> Cheats:
    cheats = []
    for number, settings in enumerate(setup.scenario.adversaries):
        where, values = (
            f"adversaries[{number}]",
            setup.plan.length + sum(each.appended_values for each in setup.defences),
        )
        if (settings.position or 0) >= values:
            raise InputError(f"{where}.position is {settings.position}, and a sum has {values:,} values.")
        if names_a_class(settings.does):
            behaviour = Behaviour(load_subclass(settings.does, f"{where}.does", BUILT_IN_ACTORS[settings.role]))
        else:
            behaviour = class_in("cheats", settings.mode.home)(settings, problem)
        cheats.append(Cheat(settings, behaviour))
    precautions: dict[str, type] = {"client": SitsOut}
    if setup.plan.has_central_noise and setup.plan.guarantee.has_noise_in_ring:
        precautions[PARAMETER_SERVER] = AddsNoiseInTheRing
    return Cheats(cheats, precautions)
