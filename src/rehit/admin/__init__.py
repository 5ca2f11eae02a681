"""What an operator does with a store: purge, stats, inspect, export and import."""
