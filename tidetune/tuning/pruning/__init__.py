"""Decides which running trials to stop. Every decision is a function of the recorded epochs."""
