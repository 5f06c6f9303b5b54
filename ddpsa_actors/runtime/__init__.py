"""Actors, mailboxes, the virtual clock, the network and random streams. Knows nothing of learning."""
