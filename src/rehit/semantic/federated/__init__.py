"""Trains a projection and its threshold across clients that keep their questions (MeanCache)."""
