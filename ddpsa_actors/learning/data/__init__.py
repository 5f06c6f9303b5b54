"""From a source to each client's records. NumPy only."""
