"""Gives a model and a loss one record at a time, so that no record can reach the result of another."""
