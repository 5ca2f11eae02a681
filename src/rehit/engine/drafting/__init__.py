"""Speculative decoding with no second model: drafts come from text that the engine has already seen."""
