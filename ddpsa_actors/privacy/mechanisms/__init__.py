"""The noise distributions. scenario/modes.py registers them."""
