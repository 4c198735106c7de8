"""Stored episodes: choosing, showing, checking, sampling again and exporting them."""
