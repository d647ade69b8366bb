"""All calls to Ray."""
