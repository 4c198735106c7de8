"""Checks of whether a run can start on this machine. None of them reads a model's weights.

`agentrl doctor` reports them all. A run makes the cheap ones before it loads anything.
"""
