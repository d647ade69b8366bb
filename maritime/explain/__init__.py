"""Explanations of one prediction of each built-in model."""
