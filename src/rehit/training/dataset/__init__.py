"""Token shards: `build` writes them, and `tokens` serves them to a training loop."""
