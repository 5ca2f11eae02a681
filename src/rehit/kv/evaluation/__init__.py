"""Measures what each method costs in quality, memory and time."""
