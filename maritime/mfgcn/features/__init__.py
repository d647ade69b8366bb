"""Node features computed from real sensor readings."""
