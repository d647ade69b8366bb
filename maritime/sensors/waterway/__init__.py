"""Fairway charts, sensor sites and their map projection."""
