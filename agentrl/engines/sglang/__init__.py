"""Sampling through an SGLang server."""
