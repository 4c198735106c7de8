"""Reward terms and their sum."""
