"""MF-GCN's segments, tracks and samples."""
