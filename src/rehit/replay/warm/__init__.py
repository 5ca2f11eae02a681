"""Fills the cache before people ask."""
