"""KV compression methods, one per file. Their interfaces are in `kv/compression/base.py`."""
