"""Prompts to answers, and scores of answers."""
