"""The wiring of each task and command."""
