"""Runs a transformers decoder on a compressed cache. `block.compress` is the way in."""
