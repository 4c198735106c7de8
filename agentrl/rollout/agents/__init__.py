"""Trains an agent that the user already has: it runs in a process of its own, and calls the policy over HTTP."""
