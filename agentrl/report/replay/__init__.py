"""Stored episodes: choosing, checking, sampling again, and the HTML report."""
