"""Cassettes: recorded answers as readable files to commit."""
