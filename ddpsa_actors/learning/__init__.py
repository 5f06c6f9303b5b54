"""Data, partitions and models; per-record norms and weighted gradient sums; batching them."""
