"""Secret sharing over m intermediate servers, as in DDP-SA. Start with protocol.py."""
