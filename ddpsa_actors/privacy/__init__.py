"""Norms to bounds and clip factors, noise, and the ledger. No actors, no I/O."""
