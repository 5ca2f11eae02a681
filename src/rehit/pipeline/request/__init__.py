"""Reads a request: its tenant, its controls and its key."""
