"""Explains why two requests share no entry, where their prompts diverge, and what to do about it."""
