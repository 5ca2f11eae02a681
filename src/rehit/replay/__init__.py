"""What-if analysis: record traffic, replay it, explain a miss, and warm the cache."""
