"""Finds the stored question that a new one paraphrases."""
