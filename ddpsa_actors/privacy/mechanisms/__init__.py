"""The noise distributions, one file each. scenario/modes.py registers them."""
