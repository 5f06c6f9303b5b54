"""The scenario schema, and loading a file into it. Never imports torch."""
