"""`cache.wrap`: the pipeline behind an SDK client."""
