"""The run folder, with its records, episodes and checkpoints, and what a run shows as it goes."""
