"""Persistent storage: datasets, the search record and checkpoints."""
