"""A task owns its loss, how outputs and labels are read, and the metrics that come of them."""
