"""Per-record gradients, equal to a one-record loop and mostly never written out."""
