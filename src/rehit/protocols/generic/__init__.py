"""Kinds of API that several providers have, each with its own field names."""
