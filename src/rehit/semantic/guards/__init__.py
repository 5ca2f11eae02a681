"""Vetoes for questions that look alike and need different answers. They know English."""
