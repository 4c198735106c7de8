"""The run folder, and what a run shows on the terminal."""
