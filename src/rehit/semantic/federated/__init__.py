"""Trains a projection and its threshold across clients that keep their questions (MeanCache)."""

import os

# Flower reads these as it loads.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
