"""Trains an agent that the user already has, which calls the policy over HTTP."""
