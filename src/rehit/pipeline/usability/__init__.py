"""Keeps answers that their callers cannot use out of the store."""
