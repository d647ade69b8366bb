"""Reads and writes datasets."""
