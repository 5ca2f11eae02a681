"""Fits predictors, adapters and converted models to sample text."""
