"""Sends misses upstream and stores their answers."""
