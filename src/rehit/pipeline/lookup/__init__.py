"""Finds stored answers."""
