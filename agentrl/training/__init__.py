"""The training loop, and what feeds, evaluates and saves it."""
