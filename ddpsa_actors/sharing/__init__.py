"""Fixed-point encoding and secret sharing. Integers in, integers out."""
