"""Hits, misses and tokens by day, model, tenant, namespace and tag."""
