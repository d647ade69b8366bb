"""CLI commands. Each imports its dependencies lazily, to keep `--help` fast."""
