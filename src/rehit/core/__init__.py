"""Keys, entries, freshness, eviction policies and counters. No I/O; the clock is passed in."""
