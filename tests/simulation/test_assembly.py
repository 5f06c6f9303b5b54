"""Modes are names in a scenario, and objects everywhere else."""

import ast
from pathlib import Path
from typing import get_args

import ddpsa_actors
from ddpsa_actors.scenario import tables

PACKAGE = Path(ddpsa_actors.__file__).parent
SWITCHES = {
    tables.Privacy: ("mechanism", "noise", "unit"),
    tables.Clipping: ("method", "norm", "per"),
    tables.Compression: ("method",),
    tables.Sharing: ("scheme",),
    tables.Data: ("source", "task", "partition", "scale"),
    tables.Model: ("kind",),
    tables.Training: ("optimizer",),
    tables.Fault: ("kind",),
}


def choices(annotation):
    return (
        {annotation}
        if isinstance(annotation, str)
        else {name for each in get_args(annotation) for name in choices(each)}
    )


# "client" is also a party's role, and "list" a type in a checkpoint.
NAMES = {
    name for table, keys in SWITCHES.items() for key in keys for name in choices(table.model_fields[key].annotation)
}
NAMES -= {"client", "list"}


def compared_names(path):
    tests = [
        node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Compare | ast.MatchValue)
    ]
    sides = [side for test in tests for side in ast.iter_child_nodes(test)]
    values = [each for side in sides for each in getattr(side, "elts", [side]) if isinstance(each, ast.Constant)]
    return {each.value for each in values} & NAMES


def test_only_the_scenario_and_the_assembly_compare_a_modes_name():
    assert {"laplace", "private-quantile", "shamir", "central", "classification"} <= NAMES
    comparing = {path.parent.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py") if compared_names(path)}
    assert comparing == {"scenario", "simulation/assembly"}
