"""Run and sweep folders, the checkpoint with its schema, and migrations."""
