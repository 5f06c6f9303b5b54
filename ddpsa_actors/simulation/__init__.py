"""Builds the actors from a scenario and runs them; run folders and checkpoints."""
