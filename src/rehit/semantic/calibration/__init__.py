"""Measures and fits a matcher on labelled pairs."""
