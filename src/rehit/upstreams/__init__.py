"""Where a miss goes: a URL, a set of replicas, or a provider with prompt caching."""
