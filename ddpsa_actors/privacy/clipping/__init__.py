"""Clipping, and the rules that choose its bounds."""
