"""Builds the parts of a run from its settings, the cheap ones first, so that bad input fails before long work."""
