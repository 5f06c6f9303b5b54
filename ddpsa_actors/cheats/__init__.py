"""What a party in [[adversaries]] does in place of its honest steps. scenario/modes.py registers the cheats."""
