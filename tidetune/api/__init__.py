"""Use cases shared by the CLI and the public Python API."""
