"""Starts the Python processes of a local Ray instance by forking, so that imports run once."""
