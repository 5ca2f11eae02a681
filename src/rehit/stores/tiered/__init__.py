"""A memory tier in front of another store."""
