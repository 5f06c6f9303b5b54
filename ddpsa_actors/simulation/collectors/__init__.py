"""Collectors are the observers that measure every run."""
