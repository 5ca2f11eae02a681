"""Builds replies, and counts what they cost and save."""
