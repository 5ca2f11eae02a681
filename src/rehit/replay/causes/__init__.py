"""Finds the causes of misses, what each costs, and its fix, in a log or in a live store."""
