"""Runs code that a model wrote, confined by bubblewrap, and offers that as the `python` tool."""
