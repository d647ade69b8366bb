"""Executes one run on one device."""
