"""Cached datasets of conversations, examples, sequences and pictures."""
