"""The paged KV cache: the pool, page tables, prefix reuse and offload."""
