"""One folder for each protocol. rounds/protocol.py is their interface, and scenario/modes.py registers them."""
