"""`cache.embedder` and `cache.retriever`."""
