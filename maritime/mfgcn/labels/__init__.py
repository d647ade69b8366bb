"""Rules that label real traffic."""
