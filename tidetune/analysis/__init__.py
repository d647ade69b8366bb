"""Statistics over recorded searches."""
