"""Assembles a scenario into objects, and runs its rounds under collectors."""
