"""Showing users their data: `check` and `inspect`."""
