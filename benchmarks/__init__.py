"""The product beside its peers, on the same work in one run. `make bench` runs it."""
