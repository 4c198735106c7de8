"""The token-level API: sampling, gradients and optimizer steps, for a loop of your own. Start with `Model`."""
