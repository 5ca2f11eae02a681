"""Why two requests share no entry, where their prompts part, and what to do about it."""
