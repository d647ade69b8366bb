"""Shared input utilities: file access, table parsing and timestamp resolution."""
