"""The record: the authoritative state of a search, in SQLite or PostgreSQL."""
