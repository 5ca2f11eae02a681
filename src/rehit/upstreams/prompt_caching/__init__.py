"""Places a provider's prompt cache breakpoints where they pay."""
