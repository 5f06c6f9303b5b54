"""Per-record gradients, which equal those of a one-record loop and are mostly never materialised."""
