"""Use cases that read or maintain recorded searches, without training."""
