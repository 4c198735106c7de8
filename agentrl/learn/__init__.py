"""The policy, the token tree that it runs on, and its update."""
