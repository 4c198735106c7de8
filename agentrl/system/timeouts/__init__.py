"""Runs users' code, such as environments and rewards, so that a hang or an exit in it costs only that one call."""
