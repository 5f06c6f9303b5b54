"""Ways to take a client's local SGD steps. All give the same update but for rounding, and each has its use."""
