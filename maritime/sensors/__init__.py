"""Readers for water level gauges, LiDAR, cameras and waterway charts."""
