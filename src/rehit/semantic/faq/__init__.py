"""Pinned question and answer rows."""
