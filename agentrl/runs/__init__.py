"""The run folder: its records, episodes and checkpoints."""
