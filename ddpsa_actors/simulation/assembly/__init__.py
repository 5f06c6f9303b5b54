"""Turns a scenario into objects. Outside this package and `scenario`, nothing compares a mode's name.

`arguments`, `data`, `mechanisms` and `privacy` do not import torch, so that `budget` seldom has to load it.
"""
