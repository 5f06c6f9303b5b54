"""Observers that measure every run."""
