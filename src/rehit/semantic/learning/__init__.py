"""Learns, for each tenant, how likely a semantic hit is to be wrong."""
