"""The `tidetune data` commands."""
