"""MAFT's layers."""
