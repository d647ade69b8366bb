"""Samples, prunes and ranks trials, without I/O."""
