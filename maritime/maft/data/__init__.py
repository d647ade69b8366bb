"""MAFT's classes, splits and decoding."""
