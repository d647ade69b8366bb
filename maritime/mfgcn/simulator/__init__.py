"""Simulation of a waterway, its traffic and its sensors."""
