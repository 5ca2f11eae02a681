"""Runs a transformers decoder on a compressed cache. The entry point is `rehit.kv.compress`."""
