"""Membership inference on the model of a finished run."""
