"""Turns a scenario into objects. Outside this package and `scenario`, nothing compares a mode's name.

`data`, `network`, `privacy` and `sharing` need no torch, so that `budget` need not load it.
"""
