"""Parses timestamps, resolves time zones and reorders streams."""
