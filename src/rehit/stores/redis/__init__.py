"""The fleet's store: Redis or Valkey, single or Cluster."""
