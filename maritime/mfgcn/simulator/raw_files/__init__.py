"""Simulated scenes in raw sensor file formats, as sample and test input for the importer."""
