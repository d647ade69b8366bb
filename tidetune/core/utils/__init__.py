"""Utilities with no knowledge of searches."""
