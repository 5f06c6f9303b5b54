"""From a source to each client's records. No torch, and pandas only in `tables`."""
