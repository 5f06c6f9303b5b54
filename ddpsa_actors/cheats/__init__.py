"""What a party in [[adversaries]] does, put in at the seams of honest code. scenario/modes.py registers them."""
