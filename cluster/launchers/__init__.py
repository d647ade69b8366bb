"""Submits a search to a cluster."""
