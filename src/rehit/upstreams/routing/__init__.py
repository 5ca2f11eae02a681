"""Spreads calls over the replicas of one service, and keeps each prompt near its cached prefix."""
