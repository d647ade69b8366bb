"""Exports searches to other tools."""
