"""Attacks on a view. Each guesses from the coalition's knowledge, and is then scored beside its chance level."""
