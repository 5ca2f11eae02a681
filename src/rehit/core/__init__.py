"""What every other package builds on: keys, entries, settings, prices, counters and eviction policies."""
