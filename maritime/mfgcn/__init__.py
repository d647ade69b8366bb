"""MF-GCN: per-ship anomaly prediction from a sliding-window graph of sensor readings."""
