"""Benchmarks beside peers. `python -m benchmarks [NAME…]` rewrites their sections of docs/benchmarks.md."""
