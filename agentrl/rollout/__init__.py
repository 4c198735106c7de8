"""Plays and scores episodes. `session` has the loop, `sources` gives it replies, and `runner` plays a batch."""
