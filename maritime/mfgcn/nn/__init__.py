"""MF-GCN's layers and loss."""
