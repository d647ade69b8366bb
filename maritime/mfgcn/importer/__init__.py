"""Imports AIS logs and shore sensor files as labeled segments."""
