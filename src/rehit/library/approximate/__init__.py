"""Reuses results for inputs that are similar but not equal. `match=` chooses the method."""
