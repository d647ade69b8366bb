"""A well-configured reference implementation with stock libraries instead of tidetune.

It reuses the tasks' losses, metrics and windows, so that both solve the same problem.
"""
