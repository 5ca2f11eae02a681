"""How processes learn of each other's writes and purges."""
