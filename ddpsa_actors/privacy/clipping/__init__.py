"""Clipping, and the rules that choose its bounds, one file each. scenario/modes.py registers them."""
