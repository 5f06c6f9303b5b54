"""A task owns its loss, how outputs and labels are read, and the figures that come of them."""
