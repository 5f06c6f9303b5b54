"""What a party in [[adversaries]] does, one file each. scenario/cheats.py registers them."""
