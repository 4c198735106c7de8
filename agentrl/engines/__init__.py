"""Engines sample tokens. They never see messages."""
