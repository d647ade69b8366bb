"""Runs a user's training function. Imports torch only for a function that asks for it."""
