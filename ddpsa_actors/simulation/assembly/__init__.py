"""Turns a scenario into objects. Outside this package and `scenario`, nothing compares a mode's name.

Only `checks`, `learning`, `models` and `setup` import torch, so that `budget` seldom has to load it.
"""
