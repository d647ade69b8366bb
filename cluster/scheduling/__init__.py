"""Orders the runs of a search and records their results. Independent of Ray."""
