"""Checkpoints: finding them, and reading their shape and weights."""
